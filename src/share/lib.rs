//! Share groups (KIP-932) at the partitions' leaders: which consumer gets which record.
//!
//! One share group's view of one partition is a **queue**, which Kafka calls a share-partition. Its `QueueState` is a
//! pure state machine (`state/`). A `Queue` holds that behind a mutex, beside the partition's replica, and its task
//! stores the state at the group's coordinator, runs its timers and writes its dead letters. The [`ShareManager`] holds
//! all of a broker's queues and share sessions. This crate knows nothing of Kafka's requests.
//!
//! # The path of a record
//!
//! 1. The high watermark passes the record. The queue's task (`queue_task.rs`) sees that, and wakes one waiting fetch.
//! 2. The fetch (`fetch.rs`) makes sure that this broker still leads, reads the log, and has `QueueState::acquire` lock
//!    the record for its member.
//! 3. The member accepts the record, and `QueueState::acknowledge` forgets it. That makes room for others at once.
//! 4. The task stores the new state. Once the coordinator has committed it, the member gets its response, and the next
//!    record of the same key may go out.

mod acknowledgement;
mod batch_cache;
mod batches;
mod context;
mod dead_letters;
mod delivery;
mod exchange;
mod fetch;
mod manager;
mod queue;
mod queue_table;
mod queue_task;
mod reader;
mod report;
mod session;
mod state;

pub use acknowledgement::{Acknowledgement, AcknowledgementKind, parse_acknowledgements};
pub use context::TopicCreator;
pub use dead_letters::{DeadLetterObstacle, DeadLetterProblem, format_owner};
pub use delivery::Delivery;
pub use fetch::ShareFetch;
pub use manager::{SessionOwner, ShareManager};
pub use report::{LeaderReport, QueueReport};
pub use session::ShareSession;
pub use state::{AcquiredRecords, RecordLimits};
