//! Every kind of file and folder that a node stores. A run in which a node creates any other fails, so that no new
//! kind escapes the test that damages each of them.

use std::path::Path;

/// What a stopped node's data directory has in the normal course of things. `*` stands for any digits.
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

/// What exists only in the middle of a job or after a fault. No start depends on its content, except that of a `.swap`
/// file, which the storage tests damage. sled is not simulated, and the tests of real processes damage it.
const TRANSIENT_FILE_KINDS: &[&str] = &[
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
];

/// The kind of a file or folder, given its path within a data directory.
pub fn file_kind_of(path: &Path) -> String {
    let names = Vec::from_iter(path.iter().map(|name| name.to_string_lossy().into_owned()));
    let generalize = |name: &String| {
        let parts = name.split('.').map(|part| if part.parse::<i64>().is_ok() { "*" } else { part });
        Vec::from_iter(parts).join(".")
    };
    let mut kind = Vec::from_iter(names.iter().map(generalize));
    match names[0].rsplit_once('-') {
        // A folder that was renamed holds what a partition's does.
        _ if kind[0] == "*.stray" && names.len() > 1 => kind[0] = "<partition>".to_owned(),
        Some((_, "delete" | "future")) if names.len() > 1 => kind[0] = "<partition>".to_owned(),
        Some((_, suffix @ ("delete" | "future"))) => kind[0] = format!("<partition>-{suffix}"),
        Some((_, index)) if index.parse::<u32>().is_ok() => kind[0] = "<partition>".to_owned(),
        _ => {}
    }
    kind.join("/")
}

pub(crate) fn is_known(kind: &str) -> bool {
    // A file is replaced by way of a temporary one.
    let kind = kind.strip_suffix(".tmp").unwrap_or(kind);
    PERMANENT_FILE_KINDS.contains(&kind) || TRANSIENT_FILE_KINDS.contains(&kind)
}
