//! Values that are read from files or a URL, such as certificates, and reloaded on demand once they are old.

use std::io::Read;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use floodmark_host::Host;
use parking_lot::Mutex;
use tokio::sync::OwnedMutexGuard;
use tokio::time::{Instant, timeout};

pub const MAX_CONTENT_BYTES: u64 = 8 << 20;
pub const FILE_CHECK_INTERVAL: Duration = Duration::from_secs(1);

/// The unparsed bytes of each source. They are kept so that parsing, which can be slow, is skipped if nothing has
/// changed.
pub type RawContent = Vec<Vec<u8>>;
type ReadFn = dyn Fn() -> Result<RawContent, String> + Send + Sync;
type ParseFn<T> = dyn Fn(&RawContent) -> Result<T, String> + Send + Sync;

/// A value that can be reloaded. If a reload fails, the previous value stays in use.
pub struct Reloadable<T> {
    /// A plural noun phrase for log lines, such as "the keys that sign tokens".
    description: String,
    read: Box<ReadFn>,
    parse: Box<ParseFn<T>>,
    /// The last value that was parsed successfully.
    value: Mutex<Option<Arc<T>>>,
    last_read: Mutex<Option<Result<RawContent, String>>>,
    /// When the source was last checked. This stays locked for the whole of a reload, so only one runs at a time.
    checked_at: Arc<tokio::sync::Mutex<Instant>>,
}

impl<T: Send + Sync + 'static> Reloadable<T> {
    /// Creates a reloadable value, which is empty until [`Self::load`] succeeds.
    pub fn new(
        description: String,
        read: impl Fn() -> Result<RawContent, String> + Send + Sync + 'static,
        parse: impl Fn(&RawContent) -> Result<T, String> + Send + Sync + 'static,
    ) -> Arc<Self> {
        Arc::new(Self {
            description,
            read: Box::new(read),
            parse: Box::new(parse),
            value: Mutex::default(),
            last_read: Mutex::default(),
            checked_at: Arc::new(Instant::now().into()),
        })
    }

    /// Reads the source, blocking, and returns whether that gave a new value. If the content or the read error is the
    /// same as last time, this returns `Ok(false)`, so each problem is reported only once.
    pub fn load(&self) -> Result<bool, String> {
        let content = (self.read)();
        let previous = self.last_read.lock().replace(content.clone());
        if previous.as_ref() == Some(&content) {
            return Ok(false);
        }
        let value = (self.parse)(&content?)?;
        *self.value.lock() = Some(Arc::new(value));
        Ok(true)
    }

    pub fn value(&self) -> Option<Arc<T>> {
        self.value.lock().clone()
    }

    /// Returns the value, first reloading it if it was last checked at least `max_age` ago.
    pub async fn reload_if_older_than(
        self: &Arc<Self>,
        max_age: Duration,
        max_wait: Duration,
        host: &Host,
    ) -> Option<Arc<T>> {
        let refresh = async {
            let this = self.clone();
            let mut checked_at = self.checked_at.clone().lock_owned().await;
            if checked_at.elapsed() >= max_age {
                *checked_at = Instant::now();
                host.blocking(move || this.reload(checked_at)).await;
            }
        };
        // On a timeout the reload continues in the background, and the old value is used meanwhile.
        let _ = timeout(max_wait, refresh).await;
        self.value()
    }

    fn reload(&self, _reload_guard: OwnedMutexGuard<Instant>) {
        match self.load() {
            Ok(true) => tracing::info!("{} have changed, and the new ones are in use", self.description),
            Ok(false) => {}
            Err(problem) => {
                tracing::warn!("{} could not be reloaded, and stay as they were: {problem}", self.description)
            }
        }
    }
}

/// Reads a whole file of at most [`MAX_CONTENT_BYTES`] from the real file system.
#[allow(clippy::disallowed_types, reason = "keys and tokens are no part of a simulated disk")]
pub fn read_file(path: &Path) -> Result<Vec<u8>, String> {
    let mut content = Vec::new();
    match std::fs::File::open(path).and_then(|file| file.take(MAX_CONTENT_BYTES + 1).read_to_end(&mut content)) {
        Ok(size) if size as u64 > MAX_CONTENT_BYTES => Err(format!("{} is too large", path.display())),
        Ok(_) => Ok(content),
        Err(error) => Err(format!("cannot read {}: {error}", path.display())),
    }
}
