//! Damages every kind of file and folder that a node stores, in every way, one case at a time.
//!
//! By default the tests run a sample of the cases. `STORED_FILES=all` runs every case, and any other value runs the
//! cases whose description contains that value.

mod damage;
mod history;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use floodmark_client::StartAt;
use floodmark_host::PlantedBugs;
use floodmark_sim::{Cluster, PERMANENT_FILE_KINDS, eventually, file_kind_of, simulate, try_simulate};
use floodmark_wire::records::Batches;
use tokio::time::{sleep, timeout};

use damage::{FileContents, FileDamage, files_under};
use history::*;

use crate::helpers::fetch_storage_problems;

const DATA_DIRECTORY: &str = "/data";
/// The sample takes one case in this many. It is a prime above the number of kinds of damage, so that the sample
/// damages neighbouring files in different ways.
const SAMPLE_STRIDE: usize = 47;

/// How the nodes are stopped before the damage is done.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum StopMode {
    Clean,
    Kill,
}

/// Which node's files are damaged, and which other nodes are down meanwhile.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Victim {
    OnlyNode,
    Leader,
    Follower,
    /// All three nodes stop, the leader last, and it is the first to return. So the controller relies on its log.
    LeaderWithAll,
    /// All three nodes stop, a follower last, and it is the first to return.
    FollowerWithAll,
}

/// One kind of damage to one file or folder.
#[derive(Clone, Debug)]
struct DamageCase {
    victim: Victim,
    stop: StopMode,
    path: PathBuf,
    damage: FileDamage,
}

impl Victim {
    fn id(self) -> i32 {
        if matches!(self, Self::Follower | Self::FollowerWithAll) { 2 } else { 1 }
    }

    fn cluster_size(self) -> i32 {
        if self == Self::OnlyNode { 1 } else { 3 }
    }

    /// The nodes that are down while the damage is done, in the order in which they stop.
    fn nodes_to_stop(self) -> Vec<i32> {
        match self {
            Self::LeaderWithAll => vec![3, 2, 1],
            Self::FollowerWithAll => vec![3, 1, 2],
            _ => vec![self.id()],
        }
    }
}

/// Writes the history and stops the nodes. Returns the victim's files as they were halfway through the history.
async fn write_history_and_stop(cluster: &mut Cluster, victim: Victim, stop: StopMode) -> FileContents {
    let older = write_history(cluster, victim.id()).await;
    if stop == StopMode::Kill {
        for id in victim.nodes_to_stop() {
            cluster.pause(id);
        }
    }
    for id in victim.nodes_to_stop() {
        match stop {
            StopMode::Clean => cluster.stop(id).await,
            StopMode::Kill => cluster.kill(id).await,
        }
    }
    older
}

/// Runs the history once to see which files it leaves, and lists the cases for them. A seed replays exactly, so each
/// case then finds the same files.
fn list_cases(victim: Victim, stop: StopMode) -> Vec<DamageCase> {
    let ((older, present), _) = simulate(1, async |world| {
        let cluster = &mut Cluster::started(&world, victim.cluster_size(), &SETTINGS).await;
        let older = write_history_and_stop(cluster, victim, stop).await;
        (older, files_under(&*cluster.disk(victim.id()), Path::new(DATA_DIRECTORY)))
    });
    let folders = BTreeSet::from_iter(present.keys().map(|file| file.parent().unwrap().to_owned()));
    let mut cases = Vec::new();
    let mut add_case = |path: &Path, damage| cases.push(DamageCase { victim, stop, path: path.to_owned(), damage });
    for folder in &folders {
        for &damage in FileDamage::FOR_FOLDERS {
            add_case(folder, damage);
        }
    }
    for (file, content) in &present {
        let has_changed = older.get(file).is_some_and(|old| old != content);
        for &damage in FileDamage::FOR_FILES {
            if damage != FileDamage::OlderCopy || has_changed {
                add_case(file, damage);
            }
        }
    }
    // Files that have been deleted since the older copy can come back.
    for file in older.keys().filter(|file| !present.contains_key(*file)) {
        add_case(file, FileDamage::OlderCopy);
    }
    cases
}

/// Runs the chosen cases for these victims on every core, and fails with a list of those that fail.
fn run_cases(victims: &[Victim]) {
    let mut all_cases = Vec::new();
    for &victim in victims {
        all_cases.extend([StopMode::Clean, StopMode::Kill].into_iter().flat_map(|stop| list_cases(victim, stop)));
    }
    let relative_paths = all_cases.iter().filter_map(|case| case.path.strip_prefix(DATA_DIRECTORY).ok());
    let kinds = BTreeSet::from_iter(relative_paths.filter(|path| !path.as_os_str().is_empty()).map(file_kind_of));
    assert_eq!(
        kinds,
        PERMANENT_FILE_KINDS.iter().map(|kind| kind.to_string()).collect(),
        "the history must create exactly the permanent kinds of file that file_kinds.rs lists"
    );

    let chosen: Vec<_> = match std::env::var("STORED_FILES") {
        Ok(filter) => {
            all_cases.iter().filter(|case| filter == "all" || format!("{case:?}").contains(&filter)).collect()
        }
        Err(_) => all_cases.iter().step_by(SAMPLE_STRIDE).collect(),
    };
    let next = AtomicUsize::new(0);
    let work = || {
        let mut failures = Vec::new();
        while let Some(case) = chosen.get(next.fetch_add(1, Relaxed)) {
            if let Err(failure) = try_simulate(1, PlantedBugs::default(), async |world| case.run(&world).await) {
                failures.push(format!("{case:?}: {failure}"));
            }
        }
        failures
    };
    let failures = std::thread::scope(|scope| {
        let threads = std::thread::available_parallelism().unwrap().get();
        let workers = Vec::from_iter((0..threads).map(|_| scope.spawn(work)));
        Vec::from_iter(workers.into_iter().flat_map(|worker| worker.join().unwrap()))
    });
    println!("{} of {} cases were run", chosen.len(), all_cases.len());
    assert!(failures.is_empty(), "{} cases fail:\n{}", failures.len(), failures.join("\n"));
}

impl DamageCase {
    async fn run(&self, world: &std::sync::Arc<floodmark_sim::World>) {
        let cluster = &mut Cluster::started(world, self.victim.cluster_size(), &SETTINGS).await;
        let older = write_history_and_stop(cluster, self.victim, self.stop).await;
        // The checker reads the files, so it would report the damage itself. What matters here is what clients see.
        cluster.ignore_violations();
        let disk = cluster.disk(self.victim.id());
        self.damage.apply(&*disk, &self.path, &older);
        let damaged_files = files_under(&*disk, Path::new(DATA_DIRECTORY));
        for id in self.victim.nodes_to_stop().into_iter().rev() {
            cluster.start(id);
            sleep(Duration::from_millis(300)).await;
        }
        match self.victim {
            Victim::OnlyNode => self.check_only_node(cluster, &damaged_files).await,
            victim => check_one_of_three(cluster, victim.id()).await,
        }
    }

    /// Checks that a single node either serves every record or reports a problem, and that it destroys no intact batch.
    async fn check_only_node(&self, cluster: &mut Cluster, damaged_files: &FileContents) {
        let has_started = timeout(Duration::from_secs(5), cluster.wait_until_all_active()).await.is_ok();
        assert!(has_started || self.path.starts_with("/data/quorum"), "the node does not start");
        // If the whole data directory is empty or an older copy, nothing is left from which the node could notice that.
        if has_started && self.path != Path::new(DATA_DIRECTORY) {
            let mut has_all_records = true;
            for (topic, content) in EXPECTED_VALUES {
                has_all_records &= read_committed(cluster, topic).await.is_some_and(|values| values == content);
            }
            let findings = fetch_storage_problems(&cluster.client(), 1).await.unwrap();
            assert!(has_all_records || !findings.is_empty(), "records are gone, and the node reports no problem");
            let kind = file_kind_of(self.path.strip_prefix(DATA_DIRECTORY).unwrap());
            let is_derived = !["<partition>", "<partition>/*.log"].contains(&&*kind) && !kind.starts_with("quorum");
            if is_derived {
                assert!(
                    has_all_records && findings.is_empty(),
                    "the damaged file should have been rebuilt: {findings:?}"
                );
            }
        }
        sleep(Duration::from_secs(2)).await;
        let remaining_files = files_under(&*cluster.disk(1), Path::new(DATA_DIRECTORY));
        let segments =
            damaged_files.iter().filter(|(file, _)| file.extension().is_some_and(|extension| extension == "log"));
        // An older copy holds records that were deleted on purpose, which the node may delete again.
        for (file, content) in segments.filter(|_| self.damage != FileDamage::OlderCopy) {
            for batch in Batches(content.clone().into()).map_while(Result::ok).map(|batch| batch.to_bytes()) {
                let still_exists =
                    remaining_files.values().any(|content| content.windows(batch.len()).any(|bytes| bytes == batch));
                assert!(still_exists, "a whole batch of {} is destroyed", file.display());
            }
        }
    }
}

/// Checks that no record is lost, even when the victim leads, and that the cluster becomes healthy by itself.
async fn check_one_of_three(cluster: &mut Cluster, victim: i32) {
    cluster.wait_until_all_active().await;
    // A read may be what finds the damage, which costs the victim its leadership until it is repaired.
    eventually("the victim has served everything", async || {
        make_leader(cluster, victim).await;
        for (topic, content) in EXPECTED_VALUES {
            assert_eq!(read_committed(cluster, topic).await?, content, "in {topic}");
            if leader_of(cluster, topic) != Some(victim) {
                return None;
            }
        }
        Some(())
    })
    .await;
    let client = cluster.client();
    let offset_at = async |start| client.resolve_offsets(STREAM_TOPIC, &[0], start).await.unwrap()[&0];
    assert_eq!([offset_at(StartAt::Earliest).await, offset_at(StartAt::Time(0)).await], [2, 2]);
    assert_eq!(eventually("the retry is answered", async || write_retriable(cluster).await).await, RETRIABLE_OFFSET);

    write(cluster, STREAM_TOPIC, "", Some("i")).await;
    eventually("the cluster is healthy", async || {
        for id in cluster.ids() {
            fetch_storage_problems(&client, id).await.ok().filter(Vec::is_empty)?;
        }
        let has_three_voters = client.describe_quorum().await.ok()?.voters.len() == 3;
        let is_in_sync = cluster.image().partitions().all(|(_, partition)| partition.in_sync_replicas.len() == 3);
        (has_three_voters && is_in_sync).then_some(())
    })
    .await;
    // Wait until retention has checked every segment, and the followers have applied whatever it deleted.
    sleep(Duration::from_secs(1)).await;
    make_leader(cluster, 3).await;
    assert_eq!(read_committed(cluster, STREAM_TOPIC).await.as_deref(), Some("abcdefghi"));
}

#[test]
fn on_one_replica_of_three_nothing_is_lost_and_the_cluster_heals() {
    run_cases(&[Victim::Leader, Victim::Follower, Victim::LeaderWithAll, Victim::FollowerWithAll]);
}

#[test]
fn on_a_single_node_no_further_data_is_destroyed_and_health_reports_the_loss() {
    run_cases(&[Victim::OnlyNode]);
}
