//! The bugs that tests plant in a node, to prove that their checks can fail. The `floodmark` program has no way to
//! enable one.
//!
//! The code for a bug sits beside the code that it breaks, behind `host.planted_bugs().has(Bug::...)`.

/// A deliberate fault in the broker's logic. Each variant describes the wrong behaviour that it switches on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Bug {
    /// The high watermark does not wait for a replica that has been proposed for the ISR.
    IgnoresProposedReplicas,
    /// The high watermark advances while the ISR is smaller than `min.insync.replicas`.
    CommitsUnderMinIsr,
    /// Writes that are still waiting for replication succeed when their leader loses its leadership.
    AcknowledgesWhenDeposed,
    /// A follower joins the ISR on reaching a new leader's high watermark, before it reaches the start of that leader's
    /// epoch.
    JoinsBeforeEpochStart,
    /// A leader trusts a follower's log end offset without checking the epoch of the follower's last batch.
    IgnoresDivergence,
    /// A replica truncates its log to its own high watermark when it starts.
    TruncatesToHighWatermarkAtStart,
    /// The controller admits to the ISR a broker that has restarted since it caught up.
    AdmitsStaleBrokerEpoch,
    /// A broker stays eligible to lead after an unclean shutdown.
    TrustsUncleanStop,
    /// A voter whose disk was wiped keeps its old identity, and so can vote twice in a term.
    VoterKeepsIdentity,
    /// The high watermark does not wait for the replicas to flush.
    CommitsBeforeFlush,
    /// A retried batch is acknowledged without waiting for the original to commit.
    AcknowledgesRetriesAtOnce,
    /// A retried batch is appended a second time.
    WritesRetriesAgain,
    /// Consumers are given records beyond the high watermark.
    ReadsPastHighWatermark,
    /// A tombstone is removed after `delete.retention.ms`, whether or not every replica has compacted it.
    RemovesTombstonesByTimer,
    /// A transaction's first write to a partition is accepted without verifying it with the coordinator.
    SkipsVerification,
    /// A fetch response lists only those aborted transactions whose markers lie within the fetched range.
    MissesLaterAborts,
    /// Markers are sent before the coordinator's commit or abort decision has been replicated.
    SendsMarkersBeforeDecisionCommits,
    /// A marker is written though a later transaction of its producer has begun.
    AcceptsLateMarkers,
    /// Now and then a commit marker is treated as written without being sent.
    DropsMarkers,
    /// A reassignment drops the old replicas as soon as the new ones are in the ISR, however few that leaves.
    FinishesReassignmentUnderMinIsr,
    /// An adding replica joins the ISR before it has flushed what it copied.
    JoinsBeforeFlushingCopy,
    /// Records count as flushed once they are queued for the write-ahead log, before its fsync.
    AcknowledgesBeforeWalFlush,
    /// A truncation leaves the removed records in the write-ahead log, so that a replay brings them back.
    ReplaysOverTruncation,
    /// A deleted topic's records stay in the write-ahead log, and are replayed into a new topic of the same name.
    ReplaysIntoRecreatedTopic,
    /// A share consumer's acknowledgement is confirmed before the delivery state is stored.
    ConfirmsBeforeStoring,
    /// A share group gets records from a leader that has not checked that it still leads.
    DeliversWithoutLeadershipCheck,
    /// A record is given up although the write of its dead letter has failed, as in Kafka.
    DropsFailedDeadLetters,
    /// A share consumer's renewal of a lock is confirmed, and does not extend the lock.
    IgnoresRenewals,
    /// The next record of a key is delivered before the acknowledgement of the one before it is stored.
    FreesKeyBeforeStoring,
    /// A share group with `read_committed` gets the records of aborted transactions.
    DeliversAbortedRecords,
    /// The controller fences brokers at random. Unlike the other bugs, this one must not make any check fail.
    FencesAtRandom,
}

impl From<Bug> for u8 {
    /// The number by which a host's set of planted bugs knows this bug.
    fn from(bug: Bug) -> Self {
        bug as Self
    }
}
