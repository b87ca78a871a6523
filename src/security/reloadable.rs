//! What is read from files or from a URL, and read again when it is next needed and has grown old.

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

/// What was read, before it is parsed. Reading is cheap, and parsing need not be.
pub type RawContent = Vec<Vec<u8>>;
type ReadFn = dyn Fn() -> Result<RawContent, String> + Send + Sync;
type ParseFn<T> = dyn Fn(&RawContent) -> Result<T, String> + Send + Sync;

pub struct Reloadable<T> {
    description: String,
    read: Box<ReadFn>,
    parse: Box<ParseFn<T>>,
    /// The last that could be parsed.
    value: Mutex<Option<Arc<T>>>,
    last_read: Mutex<Option<Result<RawContent, String>>>,
    /// Locked for as long as a reload lasts.
    checked_at: Arc<tokio::sync::Mutex<Instant>>,
}

impl<T: Send + Sync + 'static> Reloadable<T> {
    /// It has no value before [`Self::load`].
    pub fn new(
        what: String,
        read: impl Fn() -> Result<RawContent, String> + Send + Sync + 'static,
        parse: impl Fn(&RawContent) -> Result<T, String> + Send + Sync + 'static,
    ) -> Arc<Self> {
        let (read, parse, checked_at) = (Box::new(read), Box::new(parse), Arc::new(Instant::now().into()));
        Arc::new(Self {
            description: what,
            read,
            parse,
            value: Mutex::default(),
            last_read: Mutex::default(),
            checked_at,
        })
    }

    /// Blocks. Returns whether there is a new value, and reports the same trouble only once.
    pub fn load(&self) -> Result<bool, String> {
        let content = (self.read)();
        if self.last_read.lock().replace(content.clone()).as_ref() == Some(&content) {
            return Ok(false);
        }
        *self.value.lock() = Some(Arc::new((self.parse)(&content?)?));
        Ok(true)
    }

    pub fn value(&self) -> Option<Arc<T>> {
        self.value.lock().clone()
    }

    /// A reload that outlasts `patience` goes on, and the old value does meanwhile.
    pub async fn reload_if_older_than(
        self: &Arc<Self>,
        age: Duration,
        patience: Duration,
        host: &Host,
    ) -> Option<Arc<T>> {
        let refresh = async {
            let (this, mut checked_at) = (self.clone(), self.checked_at.clone().lock_owned().await);
            if checked_at.elapsed() >= age {
                *checked_at = Instant::now();
                host.blocking(move || this.reload(checked_at)).await;
            }
        };
        let _ = timeout(patience, refresh).await;
        self.value()
    }

    fn reload(&self, _turn: OwnedMutexGuard<Instant>) {
        match self.load() {
            Ok(true) => tracing::info!("{} have changed, and the new ones are in use", self.description),
            Ok(false) => {}
            Err(problem) => tracing::warn!("{} stay as they were: {problem}", self.description),
        }
    }
}

#[allow(clippy::disallowed_types, reason = "keys and tokens are no part of a simulated disk")]
pub fn read_file(path: &Path) -> Result<Vec<u8>, String> {
    let mut content = Vec::new();
    match std::fs::File::open(path).and_then(|file| file.take(MAX_CONTENT_BYTES + 1).read_to_end(&mut content)) {
        Ok(size) if size as u64 > MAX_CONTENT_BYTES => Err(format!("{} is too large", path.display())),
        Ok(_) => Ok(content),
        Err(error) => Err(format!("cannot read {}: {error}", path.display())),
    }
}
