//! Takes the place of `system_library.rs` in a build without the feature `kerberos`. No credential can exist.

use std::convert::Infallible;
use std::path::Path;

const NOT_BUILT_IN: &str = "GSSAPI needs Kerberos, which this build of Floodmark lacks; use the release archive or the \
                            container image, or build with --features kerberos";

pub struct Credential(Infallible);

pub struct SecurityContext(Infallible);

pub fn default_realm() -> Result<String, String> {
    Err(NOT_BUILT_IN.to_owned())
}

impl Credential {
    pub fn to_accept(_principal: &str, _keytab: Option<&Path>) -> Result<Self, String> {
        Err(NOT_BUILT_IN.to_owned())
    }

    pub fn to_initiate(_principal: Option<&str>, _keytab: Option<&Path>) -> Result<Self, String> {
        Err(NOT_BUILT_IN.to_owned())
    }
}

impl SecurityContext {
    pub fn accept(credential: &Credential) -> Self {
        match credential.0 {}
    }

    pub fn initiate(credential: &Credential, _service: &str) -> Result<Self, String> {
        match credential.0 {}
    }

    pub fn step(&mut self, _token: Option<&[u8]>) -> Result<Option<Vec<u8>>, String> {
        match self.0 {}
    }

    pub fn is_established(&self) -> bool {
        match self.0 {}
    }

    pub fn wrap(&mut self, _message: &[u8]) -> Result<Vec<u8>, String> {
        match self.0 {}
    }

    pub fn unwrap(&mut self, _message: &[u8]) -> Result<Vec<u8>, String> {
        match self.0 {}
    }

    pub fn client_principal(&self) -> Result<String, String> {
        match self.0 {}
    }
}
