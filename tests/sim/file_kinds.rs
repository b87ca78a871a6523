//! Lists every kind of file and folder that a node stores. A chaos run fails if a node creates any other kind, so that
//! a new kind cannot be left out of the `stored_files` tests, which damage each permanent kind.

use std::path::Path;

/// The files and folders that are normally in a stopped node's data directory. `*` stands for a number.
pub const PERMANENT_FILE_KINDS: &[&str] = &[
    "clean-stop",
    "commit-points",
    "meta.properties",
    "meta.properties.copy",
    "metadata-lineage",
    "quorum-serials",
    "recovery-points",
    "replication-offset-checkpoint",
    "retention-settings",
    "running",
    "wal-manifest",
    "*.wal",
    "<partition>",
    "<partition>/*.first",
    "<partition>/*.index",
    "<partition>/*.log",
    "<partition>/*.snapshot",
    "<partition>/*.timeindex",
    "<partition>/*.txnindex",
    "<partition>/cleaning-marks",
    "<partition>/leader-epoch-checkpoint",
    "<partition>/manifest",
    "<partition>/partition.metadata",
    "quorum",
    "quorum/journal",
    "quorum/snapshot",
];

/// The files and folders that exist only in the middle of a job or after a fault. Starting a node depends on the
/// content of none of them except `log-dirs` and a `.swap` file, which the storage tests damage. sled is not simulated,
/// so the tests with real processes damage its folder.
const TRANSIENT_FILE_KINDS: &[&str] = &[
    "log-dirs",
    "outages",
    "quorum.new",
    "quorum.new/journal",
    "quorum.new/snapshot",
    "quorum.old.*",
    "quorum/sled",
    "quorum/snapshot.*.damaged",
    "room-probe",
    "*.stray",
    "<partition>-delete",
    "<partition>-future",
    "<partition>/*.*.*.*.kept",
    "<partition>/*.*.swap",
    "<partition>/*.index.cleaned",
    "<partition>/*.log.cleaned",
    "<partition>/*.timeindex.cleaned",
    "<partition>/stray.properties",
    "<partition>/unregistered",
    "<partition>/writes.wal",
];

/// Returns the kind of a file or folder, given its path relative to a data directory. For example, the kind of
/// `orders-0/00000000000000000000.log` is `<partition>/*.log`.
pub fn file_kind_of(path: &Path) -> String {
    let names = Vec::from_iter(path.iter().map(|name| name.to_string_lossy().into_owned()));
    let generalize = |name: &String| {
        let parts = name.split('.').map(|part| if part.parse::<i64>().is_ok() { "*" } else { part });
        Vec::from_iter(parts).join(".")
    };
    let mut kind = Vec::from_iter(names.iter().map(generalize));
    match names[0].rsplit_once('-') {
        // A partition's folder that has been renamed still holds the same kinds of files.
        _ if kind[0] == "*.stray" && names.len() > 1 => kind[0] = "<partition>".to_owned(),
        Some((_, "delete" | "future")) if names.len() > 1 => kind[0] = "<partition>".to_owned(),
        Some((_, suffix @ ("delete" | "future"))) => kind[0] = format!("<partition>-{suffix}"),
        Some((_, index)) if index.parse::<u32>().is_ok() => kind[0] = "<partition>".to_owned(),
        _ => {}
    }
    kind.join("/")
}

/// Whether `kind` is in one of the two lists above.
pub(crate) fn is_known(kind: &str) -> bool {
    // A file is replaced atomically by renaming a `.tmp` file over it.
    let kind = kind.strip_suffix(".tmp").unwrap_or(kind);
    PERMANENT_FILE_KINDS.contains(&kind) || TRANSIENT_FILE_KINDS.contains(&kind)
}
