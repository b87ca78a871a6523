//! The settings that bound what clients can take.

use crate::SettingKind::{Int, List, Long};
use crate::{Setting, Support};

node_settings! {
    LIMIT_SETTINGS;
    /// The largest request. A larger one closes its connection.
    SOCKET_REQUEST_MAX_BYTES: "socket.request.max.bytes", Int(1), "104857600";
    /// The memory for all requests that are being read or served, and as much again for replies. -1 means no limit.
    QUEUED_MAX_REQUEST_BYTES: "queued.max.request.bytes", Long(-1), "268435456";
    /// The most client connections, also for one listener. It is never more than the limit on open files leaves.
    MAX_CONNECTIONS: "max.connections", Int(0), "2147483647";
    /// The most client connections from one address.
    MAX_CONNECTIONS_PER_IP: "max.connections.per.ip", Int(0), "2147483647";
    /// Other limits for some addresses, as HOST:COUNT.
    MAX_CONNECTIONS_OVERRIDES: "max.connections.per.ip.overrides", List, "";
    /// The most new client connections in a second. Others wait their turn for up to a second, and are then closed.
    MAX_CONNECTION_RATE: "max.connection.creation.rate", Int(0), "2147483647";
    /// How long a client's connection may be idle. A negative value means for ever.
    CONNECTIONS_MAX_IDLE_MS: "connections.max.idle.ms", Long(-1), "600000";
    /// The most that one Fetch returns, unless a single batch is larger.
    FETCH_MAX_BYTES: "fetch.max.bytes", Int(1024), "57671680";
    /// How many incremental fetch sessions are kept.
    FETCH_SESSION_SLOTS: "max.incremental.fetch.session.cache.slots", Int(0), "1000";
    /// The most partitions in one page of DescribeTopicPartitions.
    PARTITION_PAGE_LIMIT: "max.request.partition.size.limit", Int(1), "2000";
    /// The most partitions in the cluster. The active controller's file decides.
    MAX_PARTITIONS: "max.partitions", Int(1), "1000000";
    /// The most groups in one partition of __consumer_offsets.
    MAX_GROUPS: "max.groups.per.partition", Int(1), "20000";
    /// The most members of all the groups in one partition of __consumer_offsets.
    MAX_MEMBERS: "max.members.per.partition", Int(1), "20000";
    /// The most transactional ids in one partition of __transaction_state.
    MAX_TRANSACTIONAL_IDS: "max.transactional.ids.per.partition", Int(1), "100000";
    /// The most idempotent producers that one partition remembers. Those idle for five minutes make room.
    MAX_PRODUCERS: "max.producers.per.partition", Int(1), "100000";
    /// A client may run ahead of a quota on bytes or time by this many windows, less one.
    QUOTA_WINDOWS: "quota.window.num", Int(1), "11";
    /// The length of such a window.
    QUOTA_WINDOW_SECONDS: "quota.window.size.seconds", Int(1), "1";
    /// A client may run ahead of controller_mutation_rate by this many windows.
    MUTATION_WINDOWS: "controller.quota.window.num", Int(1), "11";
    /// The length of such a window.
    MUTATION_WINDOW_SECONDS: "controller.quota.window.size.seconds", Int(1), "1";
}
