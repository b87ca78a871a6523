//! Every kind of file and folder that a node stores, harmed in every way, one at a time.
//!
//! The tests run a slice. `STORED_FILES=all` runs every case, and any other value those whose description contains it.

mod harm;
mod history;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use floodmark_client::StartAt;
use floodmark_host::Planted;
use floodmark_sim::{Cluster, LASTING_KINDS, eventually, kind_of, simulate, try_simulate};
use floodmark_wire::NodeId;
use floodmark_wire::records::Batches;
use tokio::time::{sleep, timeout};

use harm::{Files, Harm, files_under};
use history::*;

const DATA: &str = "/data";
/// A prime above the number of harms, so that the slice takes different ones for neighbouring files.
const ONE_IN: usize = 47;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Stop {
    Clean,
    Kill,
}

/// Which node is harmed, and who else is down meanwhile.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Victim {
    OnlyNode,
    Leader,
    Follower,
    /// All three stop, the victim last, and it is the first to return. So the controller counts on its log.
    LeaderWithAll,
    FollowerWithAll,
}

#[derive(Clone, Debug)]
struct Case {
    victim: Victim,
    stop: Stop,
    path: PathBuf,
    harm: Harm,
}

impl Victim {
    fn id(self) -> i32 {
        if matches!(self, Self::Follower | Self::FollowerWithAll) { 2 } else { 1 }
    }

    fn cluster_size(self) -> i32 {
        if self == Self::OnlyNode { 1 } else { 3 }
    }

    /// In the order in which they stop.
    fn stopping(self) -> Vec<i32> {
        match self {
            Self::LeaderWithAll => vec![3, 2, 1],
            Self::FollowerWithAll => vec![3, 1, 2],
            _ => vec![self.id()],
        }
    }
}

/// Writes the history and stops the victim. Returns its files as they were halfway.
async fn prepare(cluster: &mut Cluster, victim: Victim, stop: Stop) -> Files {
    let older = write_history(cluster, victim.id()).await;
    if stop == Stop::Kill {
        victim.stopping().into_iter().for_each(|id| cluster.pause(id));
    }
    for id in victim.stopping() {
        match stop {
            Stop::Clean => cluster.stop(id).await,
            Stop::Kill => cluster.kill(id).await,
        }
    }
    older
}

/// A seed replays exactly, so each case finds the files that this run has listed.
fn cases(victim: Victim, stop: Stop) -> Vec<Case> {
    let ((older, present), _) = simulate(1, async |world| {
        let cluster = &mut Cluster::started(&world, victim.cluster_size(), &SETTINGS).await;
        let older = prepare(cluster, victim, stop).await;
        (older, files_under(&*cluster.disk(victim.id()), Path::new(DATA)))
    });
    let folders = BTreeSet::from_iter(present.keys().map(|file| file.parent().unwrap().to_owned()));
    let mut harms = Vec::new();
    harms.extend(folders.iter().flat_map(|folder| Harm::TO_FOLDERS.iter().map(move |&harm| (folder, harm))));
    for (file, content) in &present {
        let has_changed = older.get(file).is_some_and(|old| old != content);
        let applies = |harm: &&Harm| **harm != Harm::OlderCopy || has_changed;
        harms.extend(Harm::TO_FILES.iter().filter(applies).map(|&harm| (file, harm)));
    }
    harms.extend(older.keys().filter(|file| !present.contains_key(*file)).map(|file| (file, Harm::OlderCopy)));
    harms.into_iter().map(|(path, harm)| Case { victim, stop, path: path.clone(), harm }).collect()
}

fn run_cases(victims: &[Victim]) {
    let mut all = Vec::new();
    for &victim in victims {
        all.extend([Stop::Clean, Stop::Kill].into_iter().flat_map(|stop| cases(victim, stop)));
    }
    let within_data = all.iter().filter_map(|case| case.path.strip_prefix(DATA).ok());
    let kinds = BTreeSet::from_iter(within_data.filter(|path| !path.as_os_str().is_empty()).map(kind_of));
    assert_eq!(
        kinds,
        LASTING_KINDS.iter().map(|kind| kind.to_string()).collect(),
        "each kind must be listed and harmed"
    );

    let chosen: Vec<_> = match std::env::var("STORED_FILES") {
        Ok(wanted) => all.iter().filter(|case| wanted == "all" || format!("{case:?}").contains(&wanted)).collect(),
        Err(_) => all.iter().step_by(ONE_IN).collect(),
    };
    let next = AtomicUsize::new(0);
    let work = || {
        let mut failures = Vec::new();
        while let Some(case) = chosen.get(next.fetch_add(1, Relaxed)) {
            if let Err(failure) = try_simulate(1, Planted::default(), async |world| case.run(&world).await) {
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
    println!("{} of {} cases were run", chosen.len(), all.len());
    assert!(failures.is_empty(), "{} cases fail:\n{}", failures.len(), failures.join("\n"));
}

impl Case {
    async fn run(&self, world: &std::sync::Arc<floodmark_sim::World>) {
        let cluster = &mut Cluster::started(world, self.victim.cluster_size(), &SETTINGS).await;
        let older = prepare(cluster, self.victim, self.stop).await;
        // The checker takes the files for the truth. What matters here is what clients see.
        cluster.ignore_violations();
        let disk = cluster.disk(self.victim.id());
        self.harm.apply(&*disk, &self.path, &older);
        let harmed = files_under(&*disk, Path::new(DATA));
        for id in self.victim.stopping().into_iter().rev() {
            cluster.start(id);
            sleep(Duration::from_millis(300)).await;
        }
        match self.victim {
            Victim::OnlyNode => self.check_only_node(cluster, &harmed).await,
            victim => check_one_of_three(cluster, victim.id()).await,
        }
    }

    /// All is served as before, or the node says what is wrong. Either way it destroys no whole batch.
    async fn check_only_node(&self, cluster: &mut Cluster, harmed: &Files) {
        let has_started = timeout(Duration::from_secs(5), cluster.until_all_active()).await.is_ok();
        assert!(has_started || self.path.starts_with("/data/quorum"), "the node does not start");
        // A directory that is new, or wholly from the past, has nothing left in it that knows better.
        if has_started && self.path != Path::new(DATA) {
            let mut is_whole = true;
            for (topic, content) in CONTENT {
                is_whole &= read(cluster, topic).await.is_some_and(|values| values == content);
            }
            let findings = cluster.client().storage_findings(NodeId(1)).await.unwrap();
            assert!(is_whole || !findings.is_empty(), "records are gone, and nothing says so");
            let kind = kind_of(self.path.strip_prefix(DATA).unwrap());
            let is_derived = !["<partition>", "<partition>/*.log"].contains(&&*kind) && !kind.starts_with("quorum");
            assert!(!is_derived || is_whole && findings.is_empty(), "it should be rebuilt: {findings:?}");
        }
        sleep(Duration::from_secs(2)).await;
        let left = files_under(&*cluster.disk(1), Path::new(DATA));
        let segments = harmed.iter().filter(|(file, _)| file.extension().is_some_and(|extension| extension == "log"));
        // An older copy holds what was deleted on purpose, and may go again.
        for (file, content) in segments.filter(|_| self.harm != Harm::OlderCopy) {
            for batch in Batches(content.clone().into()).map_while(Result::ok).map(|batch| batch.to_bytes()) {
                let is_left = left.values().any(|content| content.windows(batch.len()).any(|bytes| bytes == batch));
                assert!(is_left, "a whole batch of {} is destroyed", file.display());
            }
        }
    }
}

/// Nothing is lost, whoever leads, and the cluster becomes healthy by itself.
async fn check_one_of_three(cluster: &mut Cluster, victim: i32) {
    cluster.until_all_active().await;
    // A read may be what finds the damage, which costs the victim its leadership until it is repaired.
    eventually("the victim has served everything", async || {
        make_leader(cluster, victim).await;
        for (topic, content) in CONTENT {
            assert_eq!(read(cluster, topic).await?, content, "in {topic}");
            (leader_of(cluster, topic) == Some(victim)).then_some(())?;
        }
        Some(())
    })
    .await;
    let client = cluster.client();
    let offset_at = async |start| client.offsets(STREAM, &[0], start).await.unwrap()[&0];
    assert_eq!([offset_at(StartAt::Earliest).await, offset_at(StartAt::Time(0)).await], [2, 2]);
    assert_eq!(eventually("the retry is answered", async || write_retriable(cluster).await).await, RETRIABLE_OFFSET);

    write(cluster, STREAM, "", Some("i")).await;
    eventually("the cluster is healthy", async || {
        for id in cluster.ids() {
            client.storage_findings(NodeId(id)).await.ok().filter(Vec::is_empty)?;
        }
        let has_three_voters = client.describe_quorum().await.ok()?.voters.len() == 3;
        let is_in_sync = cluster.image().partitions().all(|(_, partition)| partition.in_sync_replicas.len() == 3);
        (has_three_voters && is_in_sync).then_some(())
    })
    .await;
    // By now retention has looked at every segment, and the followers have heard what it found.
    sleep(Duration::from_secs(1)).await;
    make_leader(cluster, 3).await;
    assert_eq!(read(cluster, STREAM).await.as_deref(), Some("abcdefghi"));
}

#[test]
fn on_one_replica_of_three_nothing_is_lost_and_the_cluster_heals() {
    run_cases(&[Victim::Leader, Victim::Follower, Victim::LeaderWithAll, Victim::FollowerWithAll]);
}

#[test]
fn on_a_single_node_nothing_more_is_destroyed_and_health_says_what_is() {
    run_cases(&[Victim::OnlyNode]);
}
