//! Reading one topic as a member of a share group (KIP-932), whose members take records as from a queue.

mod acquired;
mod membership;
mod session;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use floodmark_wire::{ApiError, ErrorCode, NodeId};
use kafka_protocol::messages::ShareFetchResponse;
use tokio::time::{Instant, sleep, sleep_until};

use acquired::AcquiredOffsets;
use membership::{ShareMembership, UNASSIGNED_HEARTBEAT_INTERVAL};
use session::{Acknowledgements, ShareSession};

use crate::consumer::METADATA_REFRESH_INTERVAL;
use crate::{Client, ClientError, ConsumerRecord, Result, StalledPartition, TopicInfo, TopicPartition};

/// While there are no records, the fetches from all leaders together wait this long.
const IDLE_ROUND_TIME: Duration = Duration::from_millis(300);
/// The pause after a heartbeat that has failed while the caller works on its records.
const HEARTBEAT_RETRY_DELAY: Duration = Duration::from_secs(1);

/// A member of a share group. It holds the records of one [`Self::poll`] at a time, until [`Self::accept`] or
/// [`Self::close`].
///
/// It fetches from one leader after another. Fetches from all of them at once would acquire records while the caller is
/// busy, and could not keep to a limit together.
pub struct ShareConsumer {
    client: Client,
    membership: ShareMembership,
    topic: TopicInfo,
    next_metadata_refresh: Instant,
    /// The open sessions that hold no records.
    idle_sessions: BTreeMap<NodeId, ShareSession>,
    held: Option<HeldRecords>,
    /// The leader that returned records last. The next poll begins after it, so that a busy leader starves no other.
    last_leader: Option<NodeId>,
    /// Whether the last poll found no records. Only then does a fetch wait, so that an idle leader delays no busy one.
    is_idle: bool,
    stalls: BTreeMap<i32, StalledPartition>,
}

/// What one fetch has acquired, with the session that holds it.
struct HeldRecords {
    leader: NodeId,
    /// The error, once a renewal has found the session broken.
    session: Result<ShareSession>,
    partitions: BTreeMap<i32, AcquiredOffsets>,
    renewal_interval: Duration,
    next_renewal: Instant,
}

/// Records whose acceptance the broker has not confirmed. The group may deliver them again.
#[derive(Clone, Debug)]
pub struct UnconfirmedAcceptance {
    pub topic_partition: TopicPartition,
    pub records: usize,
    pub error: ClientError,
}

impl ShareConsumer {
    /// Fails if the topic does not exist. The first poll joins the group.
    pub async fn new(client: Client, group: &str, topic: &str) -> Result<Self> {
        Ok(Self {
            membership: ShareMembership::new(client.clone(), group, topic),
            topic: client.fetch_topic_metadata(topic).await?,
            client,
            next_metadata_refresh: Instant::now() + METADATA_REFRESH_INTERVAL,
            idle_sessions: BTreeMap::new(),
            held: None,
            last_leader: None,
            is_idle: false,
            stalls: BTreeMap::new(),
        })
    }

    pub fn has_assignment(&self) -> bool {
        self.membership.assigned_indexes(self.topic.id).next().is_some()
    }

    /// Returns the partition whose fetches have been failing for the longest time. The other partitions are still being
    /// read.
    pub fn longest_stall(&self) -> Option<&StalledPartition> {
        self.stalls.values().min_by_key(|stall| stall.since)
    }

    /// Acquires the next records, and never more than `limit`. The result is empty if none has come in a short wait.
    ///
    /// This releases the records of the last poll, unless they have been accepted. Cancelling it releases whatever it
    /// has acquired.
    pub async fn poll(&mut self, limit: Option<u64>) -> Result<Vec<ConsumerRecord>> {
        self.release().await;
        let mut backoff = self.client.backoff();
        loop {
            match self.poll_once(limit).await {
                Ok(records) => return Ok(records),
                Err(error) => backoff.wait_or_fail(error).await?,
            }
        }
    }

    /// Runs `work`, and meanwhile sends heartbeats and renews the locks of the records that the consumer holds.
    ///
    /// `work` is not polled during a request, because a request that is cancelled would break its session.
    pub async fn keep_alive_during<T>(&mut self, work: impl Future<Output = T>) -> T {
        let mut work = std::pin::pin!(work);
        let mut next_heartbeat = self.membership.next_heartbeat;
        loop {
            let due = self.held.as_ref().map_or(next_heartbeat, |held| held.next_renewal.min(next_heartbeat));
            tokio::select! {
                biased;
                output = &mut work => return output,
                () = sleep_until(due) => {}
            }
            if let Some(held) = &mut self.held {
                held.renew_if_due().await;
            }
            // After an error the heartbeat stays due, so the next poll repeats it and handles the error.
            next_heartbeat = match self.membership.heartbeat_if_due().await {
                Ok(()) => self.membership.next_heartbeat,
                Err(_) => Instant::now() + HEARTBEAT_RETRY_DELAY,
            };
        }
    }

    /// Accepts the records of the last poll, and returns those for which the broker has not confirmed that.
    ///
    /// Nothing is retried, because a new session or a new leader does not know the locks.
    pub async fn accept(&mut self) -> Vec<UnconfirmedAcceptance> {
        let Some(mut held) = self.held.take() else { return Vec::new() };
        let acceptances = held.partitions.iter().map(|(&index, offsets)| (index, offsets.to_acceptances())).collect();
        let failures = held.acknowledge(&acceptances).await;
        // After a failure the session is dropped, which releases whatever it still holds.
        if failures.is_empty()
            && let Ok(session) = held.session
        {
            self.idle_sessions.insert(held.leader, session);
        }
        let describe = |(index, error)| UnconfirmedAcceptance {
            topic_partition: TopicPartition::new(&self.topic.name, index),
            records: held.partitions.get(&index).map_or(0, AcquiredOffsets::record_count),
            error,
        };
        failures.into_iter().map(describe).filter(|unconfirmed| unconfirmed.records > 0).collect()
    }

    /// Releases the records that have not been accepted, and leaves the group.
    pub async fn close(mut self) {
        self.release().await;
        for session in self.idle_sessions.into_values() {
            session.close().await;
        }
        self.membership.leave().await;
    }

    async fn release(&mut self) {
        if let Some(HeldRecords { session: Ok(session), .. }) = self.held.take() {
            session.close().await;
        }
    }

    /// Fetches from each leader in turn, until one has records. Fails if no assigned partition can be read.
    async fn poll_once(&mut self, limit: Option<u64>) -> Result<Vec<ConsumerRecord>> {
        self.membership.heartbeat_if_due().await?;
        if self.next_metadata_refresh <= Instant::now() {
            self.topic = self.client.fetch_topic_metadata(&self.topic.name).await?;
            self.next_metadata_refresh = Instant::now() + METADATA_REFRESH_INTERVAL;
        }
        let assigned = BTreeSet::from_iter(self.membership.assigned_indexes(self.topic.id));
        self.stalls.retain(|index, _| assigned.contains(index));
        let mut leaders = Vec::from_iter(self.group_by_leader(&assigned));
        self.idle_sessions.retain(|leader, _| leaders.iter().any(|(wanted, _)| wanted == leader));
        let already_served = leaders.partition_point(|(leader, _)| Some(*leader) <= self.last_leader);
        leaders.rotate_left(already_served);

        let max_wait = if self.is_idle { IDLE_ROUND_TIME / leaders.len().max(1) as u32 } else { Duration::ZERO };
        for (leader, partitions) in leaders {
            let records = self.fetch_from(leader, partitions, limit, max_wait).await?;
            if self.held.is_some() {
                self.last_leader = Some(leader);
                self.is_idle = false;
                return Ok(records);
            }
        }
        self.is_idle = true;
        match self.longest_stall() {
            Some(stall) if self.stalls.len() == assigned.len() => return Err(stall.error.clone()),
            // A fetch that fails does not wait, so this pause takes its place.
            Some(_) => sleep(max_wait).await,
            None if assigned.is_empty() => sleep(UNASSIGNED_HEARTBEAT_INTERVAL).await,
            None => {}
        }
        Ok(Vec::new())
    }

    /// Leaves out the partitions without a known leader, which count as stalled.
    fn group_by_leader(&mut self, indexes: &BTreeSet<i32>) -> BTreeMap<NodeId, BTreeSet<i32>> {
        let mut by_leader = BTreeMap::<_, BTreeSet<_>>::new();
        for &index in indexes {
            // The coordinator may know of a new partition before the metadata that this consumer has.
            if let Some(leader) = self.topic.partitions.get(&index).and_then(|partition| partition.leader) {
                by_leader.entry(leader).or_default().insert(index);
            } else {
                let problem = format!("{} has no leader", TopicPartition::new(&self.topic.name, index));
                self.record_stall(index, ApiError::new(ErrorCode::LeaderNotAvailable, problem).into());
            }
        }
        by_leader
    }

    /// Fetches from one leader, and holds whatever that acquires. A retriable error only stalls its partitions.
    async fn fetch_from(
        &mut self,
        leader: NodeId,
        partitions: BTreeSet<i32>,
        limit: Option<u64>,
        max_wait: Duration,
    ) -> Result<Vec<ConsumerRecord>> {
        let fetch = async {
            let mut session = self.take_session(leader, &partitions).await?;
            let response = session.fetch(limit, max_wait).await?;
            Ok::<_, ClientError>((session, response))
        };
        match fetch.await {
            Ok((session, response)) => {
                // A response may leave out a partition that has neither records nor an error.
                let former_stalls = self.stalls.extract_if(.., |index, _| partitions.contains(index)).collect();
                self.hold_records(leader, session, &response, former_stalls)
            }
            Err(error) if error.is_retriable() => {
                for index in partitions {
                    self.record_stall(index, error.clone());
                }
                Ok(Vec::new())
            }
            Err(error) => Err(error),
        }
    }

    /// Takes the session with `leader`, or replaces it if it is for other partitions.
    async fn take_session(&mut self, leader: NodeId, partitions: &BTreeSet<i32>) -> Result<ShareSession> {
        match self.idle_sessions.remove(&leader) {
            Some(session) if session.is_usable_for(self.topic.id, partitions) => return Ok(session),
            Some(outdated) => outdated.close().await,
            None => {}
        }
        let address = self.client.cached_address(Some(leader))?;
        let member = self.membership.member.clone();
        ShareSession::connect(self.client.clone(), member, address, self.topic.id, partitions.clone()).await
    }

    /// Returns the records that `response` has acquired. A partition that has failed again gets its stall back from
    /// `former_stalls`.
    fn hold_records(
        &mut self,
        leader: NodeId,
        session: ShareSession,
        response: &ShareFetchResponse,
        mut former_stalls: BTreeMap<i32, StalledPartition>,
    ) -> Result<Vec<ConsumerRecord>> {
        let mut records = Vec::new();
        let mut partitions = BTreeMap::new();
        for data in response.responses.iter().flat_map(|topic| &topic.partitions) {
            let index = data.partition_index;
            let problem = format!("cannot read {}", TopicPartition::new(&self.topic.name, index));
            match ApiError::check(data.error_code, Some(&problem)) {
                Err(error) if error.code().is_retriable() => {
                    self.stalls.extend(former_stalls.remove_entry(&index));
                    self.record_stall(index, error.into());
                }
                Err(error) => return Err(error.into()),
                Ok(()) if data.acquired_records.is_empty() => {}
                Ok(()) => {
                    let (offsets, acquired) = AcquiredOffsets::from_response(data)?;
                    partitions.insert(index, offsets);
                    records.extend(acquired);
                }
            }
        }
        if partitions.is_empty() {
            self.idle_sessions.insert(leader, session);
        } else {
            // A third of the lock's time leaves room for a renewal that is slow or late.
            let renewal_interval = Duration::from_millis((response.acquisition_lock_timeout_ms / 3).max(100) as u64);
            let next_renewal = Instant::now() + renewal_interval;
            self.held = Some(HeldRecords { leader, session: Ok(session), partitions, renewal_interval, next_renewal });
        }
        Ok(records)
    }

    fn record_stall(&mut self, index: i32, error: ClientError) {
        StalledPartition::record(&mut self.stalls, TopicPartition::new(&self.topic.name, index), error);
        // The error may mean that a leader has changed.
        self.next_metadata_refresh = Instant::now();
    }
}

impl HeldRecords {
    async fn renew_if_due(&mut self) {
        if self.next_renewal <= Instant::now() {
            self.next_renewal = Instant::now() + self.renewal_interval;
            let renewals = self.partitions.iter().map(|(&index, offsets)| (index, offsets.to_renewals())).collect();
            // A group may forbid renewals. If a lock then expires, the acceptance reports that.
            self.acknowledge(&renewals).await;
        }
    }

    /// Returns the partitions whose acknowledgements are not confirmed, each with the reason.
    async fn acknowledge(&mut self, acknowledgements: &Acknowledgements) -> Vec<(i32, ClientError)> {
        let results = match &mut self.session {
            Ok(session) => session.acknowledge(acknowledgements).await,
            Err(error) => Err(error.clone()),
        };
        match results {
            Ok(results) => results.into_iter().filter_map(|(index, result)| Some((index, result.err()?))).collect(),
            Err(error) => {
                self.session = Err(error.clone());
                acknowledgements.keys().map(|&index| (index, error.clone())).collect()
            }
        }
    }
}
