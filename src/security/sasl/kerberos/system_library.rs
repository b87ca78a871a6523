//! The calls into MIT Kerberos's GSS-API. Most of them can block, on files or on the KDC.

use std::ffi::CString;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::ptr::null_mut;

use libgssapi::context::{ClientCtx, CtxFlags, SecurityContext as _, ServerCtx};
use libgssapi::credential::Cred;
use libgssapi::error::{Error, MajorFlags};
use libgssapi::name::Name;
use libgssapi::oid::{GSS_MECH_KRB5, GSS_NT_HOSTBASED_SERVICE, GSS_NT_KRB5_PRINCIPAL};
use libgssapi_sys as sys;

/// The keys or tickets of one principal.
pub struct Credential(Cred);

/// One end of a login.
pub enum SecurityContext {
    Server(ServerCtx),
    Client(ClientCtx),
}

/// Evaluates `$call` with `$context` bound to the library's context, whichever end it is.
macro_rules! on_either_end {
    ($this:expr, $context:ident => $call:expr) => {
        match $this {
            SecurityContext::Server($context) => $call,
            SecurityContext::Client($context) => $call,
        }
    };
}

/// The `default_realm` of `krb5.conf`, which the library adds to a name that has none.
pub fn default_realm() -> Result<String, String> {
    let name = Name::new(b"any", Some(GSS_NT_KRB5_PRINCIPAL)).and_then(|name| name.canonicalize(Some(GSS_MECH_KRB5)));
    let name = name.map_err(|error| format!("Kerberos has no default realm: {error}"))?.to_string();
    Ok(name.rsplit('@').next().unwrap_or_default().to_owned())
}

impl Credential {
    pub fn to_accept(principal: &str, keytab: Option<&Path>) -> Result<Self, String> {
        let sources = Vec::from_iter(keytab.map(|path| ("keytab", path.as_os_str().as_bytes())));
        // As in Java, `*` stands for every principal in the keytab.
        let credential = acquire(Some(principal).filter(|name| *name != "*"), sys::GSS_C_ACCEPT, &sources);
        credential.map_err(|problem| format!("cannot use the keys of {principal}: {problem}"))
    }

    /// With a keytab, the library gets and renews the tickets by itself, and keeps them in this process's memory.
    pub fn to_initiate(principal: Option<&str>, keytab: Option<&Path>) -> Result<Self, String> {
        let cache = format!("MEMORY:floodmark-{}", principal.unwrap_or_default());
        let sources = keytab.map(|path| [("client_keytab", path.as_os_str().as_bytes()), ("ccache", cache.as_bytes())]);
        let credential = acquire(principal, sys::GSS_C_INITIATE, sources.as_ref().map_or(&[], |sources| sources));
        credential.map_err(|problem| format!("cannot get a Kerberos ticket: {problem}"))
    }
}

/// Acquires a credential from the keytab and the ticket cache in `sources`, or else from the system's defaults.
#[allow(unsafe_code, reason = "libgssapi has no safe form of gss_acquire_cred_from")]
fn acquire(principal: Option<&str>, usage: u32, sources: &[(&str, &[u8])]) -> Result<Credential, String> {
    let c_string = |bytes: &[u8]| CString::new(bytes).map_err(describe);
    let strings = sources.iter().map(|(key, value)| Ok((c_string(key.as_bytes())?, c_string(value)?)));
    let strings = strings.collect::<Result<Vec<_>, String>>()?;
    let to_element = |(key, value): &(CString, CString)| sys::gss_key_value_element_desc {
        key: key.as_ptr(),
        value: value.as_ptr(),
    };
    let mut elements = Vec::from_iter(strings.iter().map(to_element));
    let store = sys::gss_key_value_set_desc { count: elements.len() as u32, elements: elements.as_mut_ptr() };
    let check = |major: u32, minor: u32| match major {
        sys::GSS_S_COMPLETE => Ok(()),
        _ => Err(describe(Error { major: MajorFlags::from_bits_retain(major), minor })),
    };
    let kerberos: &[u8] = &GSS_MECH_KRB5;
    let mut mechanism =
        sys::gss_OID_desc { length: kerberos.len() as u32, elements: kerberos.as_ptr().cast_mut().cast() };
    let mut mechanisms = sys::gss_OID_set_desc { count: 1, elements: &mut mechanism };
    let mut minor = 0;
    let mut name = null_mut();
    let mut credential = null_mut();
    // SAFETY: Every pointer is null where the API allows that, or refers to a value that outlives the call. The library
    // only reads the text, the mechanisms and the store. The name is released once, and the credential's owner releases the credential.
    unsafe {
        if let Some(principal) = principal {
            let mut text =
                sys::gss_buffer_desc { length: principal.len(), value: principal.as_ptr().cast_mut().cast() };
            check(sys::gss_import_name(&mut minor, &mut text, sys::GSS_C_NT_USER_NAME, &mut name), minor)?;
        }
        let store = if elements.is_empty() { std::ptr::null() } else { &raw const store };
        let major = sys::gss_acquire_cred_from(
            &mut minor,
            name,
            0,
            &mut mechanisms,
            usage as i32,
            store,
            &mut credential,
            null_mut(),
            null_mut(),
        );
        sys::gss_release_name(&mut 0, &mut name);
        check(major, minor)?;
        Ok(Credential(Cred::from_c(credential)))
    }
}

impl SecurityContext {
    pub fn accept(credential: &Credential) -> Self {
        Self::Server(ServerCtx::new(Some(credential.0.clone())))
    }

    /// `service` is the server's name, as `SERVICE@HOST`.
    pub fn initiate(credential: &Credential, service: &str) -> Result<Self, String> {
        let target = Name::new(service.as_bytes(), Some(GSS_NT_HOSTBASED_SERVICE)).map_err(describe)?;
        let flags = CtxFlags::GSS_C_MUTUAL_FLAG | CtxFlags::GSS_C_INTEG_FLAG;
        Ok(Self::Client(ClientCtx::new(Some(credential.0.clone()), target, flags, Some(GSS_MECH_KRB5))))
    }

    /// Takes the other end's token, and returns the next one for it, if there is one.
    pub fn step(&mut self, token: Option<&[u8]>) -> Result<Option<Vec<u8>>, String> {
        let next = match self {
            Self::Server(context) => context.step(token.unwrap_or_default(), None),
            Self::Client(context) => context.step(token, None),
        };
        Ok(next.map_err(describe)?.map(|token| token.to_vec()))
    }

    pub fn is_established(&self) -> bool {
        on_either_end!(self, context => context.is_complete())
    }

    /// Adds a checksum to `message`, without encrypting it.
    pub fn wrap(&mut self, message: &[u8]) -> Result<Vec<u8>, String> {
        Ok(on_either_end!(self, context => context.wrap(false, message)).map_err(describe)?.to_vec())
    }

    pub fn unwrap(&mut self, message: &[u8]) -> Result<Vec<u8>, String> {
        Ok(on_either_end!(self, context => context.unwrap(message)).map_err(describe)?.to_vec())
    }

    pub fn client_principal(&self) -> Result<String, String> {
        let name = on_either_end!(self, context => context.source_name()).and_then(|name| name.display_name());
        String::from_utf8(name.map_err(describe)?.to_vec()).map_err(describe)
    }
}

/// The library's messages can quote what a client has sent.
fn describe(error: impl ToString) -> String {
    error.to_string().trim().replace(char::is_control, " ")
}
