//! A disk that, when the power fails, loses and tears whatever was not synced.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind, IoSlice};
use std::path::Path;
use std::sync::Arc;

use floodmark_host::{Disk, File, FileLock, OpenMode};
use floodmark_raft::{AppliedStore, Change, MemoryStore};
use parking_lot::Mutex;

use crate::World;

pub struct SimDisk {
    world: Arc<World>,
    root: Arc<Directory>,
    /// Stands in for sled's folder. It is saved only now and then, so it comes back stale.
    applied: Arc<Mutex<MemoryStore>>,
}

/// What programs see, and what the device holds.
#[derive(Default)]
struct Cached<T> {
    current: T,
    durable: T,
}

type Directory = Mutex<Cached<BTreeMap<String, Entry>>>;

#[derive(Clone)]
enum Entry {
    Directory(Arc<Directory>),
    File(Arc<SimFile>),
}

struct SimFile {
    world: Arc<World>,
    content: Mutex<Cached<Vec<u8>>>,
}

impl SimDisk {
    pub fn new(world: &Arc<World>) -> Arc<Self> {
        Arc::new(Self { world: world.clone(), root: Arc::default(), applied: Arc::default() })
    }

    pub fn lose_power(&self) {
        self.forget_unsynced(&self.root);
    }

    pub fn open_applied_store(&self) -> Box<dyn AppliedStore> {
        Box::new(ForgetfulStore {
            world: self.world.clone(),
            current: self.applied.lock().clone(),
            saved: self.applied.clone(),
        })
    }

    fn forget_unsynced(&self, directory: &Directory) {
        let names = &mut *directory.lock();
        // The kernel may have written any directory out by itself.
        if self.world.random(0..2) == 0 {
            names.current.clone_from(&names.durable);
        }
        names.durable.clone_from(&names.current);
        for entry in names.current.values() {
            match entry {
                Entry::Directory(inner) => self.forget_unsynced(inner),
                Entry::File(file) => file.tear(),
            }
        }
    }

    fn directory(&self, path: &Path) -> io::Result<Arc<Directory>> {
        names_in(path).try_fold(self.root.clone(), |directory, name| match directory.lock().current.get(&name) {
            Some(Entry::Directory(inner)) => Ok(inner.clone()),
            Some(Entry::File(_)) => Err(ErrorKind::NotADirectory.into()),
            None => Err(ErrorKind::NotFound.into()),
        })
    }

    fn place(&self, path: &Path) -> io::Result<(Arc<Directory>, String)> {
        Ok((self.directory(path.parent().unwrap())?, names_in(path).last().unwrap()))
    }

    fn take(&self, path: &Path) -> io::Result<Entry> {
        let (directory, name) = self.place(path)?;
        Ok(directory.lock().current.remove(&name).ok_or(ErrorKind::NotFound)?)
    }
}

fn names_in(path: &Path) -> impl Iterator<Item = String> {
    path.iter().map(|name| name.to_string_lossy().into_owned()).filter(|name| name != "/" && name != ".")
}

impl Disk for SimDisk {
    fn open(&self, path: &Path, mode: OpenMode) -> io::Result<Arc<dyn File>> {
        let (directory, name) = self.place(path)?;
        let names = &mut directory.lock().current;
        if mode == OpenMode::Existing && !names.contains_key(&name) {
            return Err(ErrorKind::NotFound.into());
        }
        let new_file = || Entry::File(Arc::new(SimFile { world: self.world.clone(), content: Mutex::default() }));
        let Entry::File(file) = names.entry(name).or_insert_with(new_file) else {
            return Err(ErrorKind::IsADirectory.into());
        };
        if mode == OpenMode::Replace {
            file.truncate(0)?;
        }
        Ok(file.clone())
    }

    fn create_dir_all(&self, path: &Path) -> io::Result<()> {
        if self.directory(path).is_err() {
            self.create_dir_all(path.parent().unwrap())?;
            let (parent, name) = self.place(path)?;
            parent.lock().current.entry(name).or_insert_with(|| Entry::Directory(Arc::default()));
        }
        Ok(())
    }

    fn list(&self, directory: &Path) -> io::Result<Vec<String>> {
        Ok(self.directory(directory)?.lock().current.keys().cloned().collect())
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        let ((directory, name), entry) = (self.place(to)?, self.take(from)?);
        directory.lock().current.insert(name, entry);
        Ok(())
    }

    fn remove_file(&self, path: &Path) -> io::Result<()> {
        self.take(path).map(drop)
    }

    fn remove_dir_all(&self, path: &Path) -> io::Result<()> {
        self.take(path).map(drop)
    }

    fn sync_dir(&self, path: &Path) -> io::Result<()> {
        let directory = self.directory(path)?;
        let names = &mut *directory.lock();
        names.durable.clone_from(&names.current);
        Ok(())
    }

    /// One process at a time runs on a simulated machine, so there is nobody to keep out.
    fn lock(&self, _: &Path) -> io::Result<FileLock> {
        Ok(Box::new(()))
    }
}

impl SimFile {
    /// Some of what was written since the last sync reached the device, and the file may have grown with zeros.
    fn tear(&self) {
        let Cached { current, durable } = &mut *self.content.lock();
        let agreed = current.iter().zip(&*durable).take_while(|(new, old)| new == old).count();
        let written = self.world.random(agreed as u64..current.len() as u64 + 1) as usize;
        let size = [durable.len(), written, current.len()][self.world.random(0..3) as usize].max(written);
        durable.resize(size, 0);
        durable[..written].copy_from_slice(&current[..written]);
        current.clone_from(durable);
    }
}

impl File for SimFile {
    fn size(&self) -> io::Result<u64> {
        Ok(self.content.lock().current.len() as u64)
    }

    fn read_exact_at(&self, buffer: &mut [u8], position: u64) -> io::Result<()> {
        let (content, start) = (self.content.lock(), position as usize);
        buffer.copy_from_slice(content.current.get(start..start + buffer.len()).ok_or(ErrorKind::UnexpectedEof)?);
        Ok(())
    }

    fn read_cached_at(&self, buffer: &mut [u8], position: u64) -> io::Result<()> {
        if self.world.random(0..10) == 0 {
            Err(ErrorKind::WouldBlock.into())
        } else {
            self.read_exact_at(buffer, position)
        }
    }

    fn write_all_at(&self, parts: &mut [IoSlice<'_>], position: u64) -> io::Result<()> {
        let (content, mut start) = (&mut self.content.lock().current, position as usize);
        for part in parts {
            content.resize(content.len().max(start + part.len()), 0);
            content[start..start + part.len()].copy_from_slice(part);
            start += part.len();
        }
        Ok(())
    }

    fn truncate(&self, size: u64) -> io::Result<()> {
        self.content.lock().current.resize(size as usize, 0);
        Ok(())
    }

    fn sync(&self) -> io::Result<()> {
        let Cached { current, durable } = &mut *self.content.lock();
        durable.clone_from(current);
        Ok(())
    }
}

struct ForgetfulStore {
    world: Arc<World>,
    current: MemoryStore,
    saved: Arc<Mutex<MemoryStore>>,
}

impl AppliedStore for ForgetfulStore {
    fn records(&self) -> io::Result<Vec<Change>> {
        self.current.records()
    }

    fn apply(&mut self, changes: &[Change]) -> io::Result<()> {
        self.current.apply(changes)?;
        if self.world.random(0..5) == 0 {
            self.saved.lock().clone_from(&self.current);
        }
        Ok(())
    }

    fn close(self: Box<Self>) -> io::Result<()> {
        *self.saved.lock() = self.current;
        Ok(())
    }
}
