//! Bugs that tests plant, to prove that their checks can fail. The `floodmark` program has no way to arm one.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Bug {
    /// The high watermark does not wait for a replica that has been proposed for the ISR.
    IgnoresProposedReplicas,
    CommitsUnderMinIsr,
    /// Writes that are waiting when their leader is deposed succeed.
    AcknowledgesWhenDeposed,
    /// A follower joins the ISR at a new leader's high watermark, short of the start of its epoch.
    JoinsBeforeEpochStart,
    /// A leader takes a follower's log end on trust, whatever its epoch.
    IgnoresDivergence,
    CutsToHighWatermarkAtStart,
    /// The controller admits to the ISR a broker that has restarted since it caught up.
    AdmitsEarlierLife,
    /// A broker stays eligible to lead after an unclean stop.
    TrustsUncleanStop,
    /// A voter with a new disk votes as its old self.
    VoterKeepsIdentity,
    /// The high watermark does not wait for the replicas to sync.
    CommitsBeforeSync,
    /// A retried batch is acknowledged without waiting for the original to commit.
    AcknowledgesRetriesAtOnce,
    WritesRetriesAgain,
    ReadsPastHighWatermark,
    /// A tombstone goes after `delete.retention.ms`, whether or not every replica has compacted it.
    RemovesTombstonesByTimer,
    /// A transaction's first write to a partition is taken without asking its coordinator.
    SkipsVerification,
    /// A fetch is told only of the aborts whose markers it reaches.
    MissesLaterAborts,
    /// Markers are sent while the decision is still on the coordinator alone.
    MarksBeforeDeciding,
    /// A marker is written though a later transaction of its producer has begun.
    TakesLateMarkers,
    /// Now and then a commit marker is taken for written, and never sent.
    DropsMarkers,
    /// A reassignment drops the old replicas as soon as the new ones are in the ISR, however few that leaves.
    FinishesMoveUnderMinIsr,
    /// A replica that a reassignment adds joins the ISR before it has synced what it copied.
    JoinsBeforeSyncingCopy,
    /// The controller fences brokers at random. This one must do no harm.
    AccusesAtRandom,
}

/// A set of bugs, empty by default.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PlantedBugs(u32);

impl PlantedBugs {
    #[must_use]
    pub fn with(self, bug: Bug) -> Self {
        Self(self.0 | 1 << bug as u32)
    }

    pub fn has(self, bug: Bug) -> bool {
        self.with(bug) == self
    }
}
