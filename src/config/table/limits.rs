//! The settings that limit the resources that clients can use.

use crate::SettingKind::{Int, Long, Text};
use crate::{Setting, Support};

node_settings! {
    LIMIT_SETTINGS;
    /// The maximum size of a request. A larger one closes its connection.
    SOCKET_REQUEST_MAX_BYTES: "socket.request.max.bytes", Int(1), "104857600";
    /// The total memory for requests that are being read or served. Responses get a separate budget of the same size.
    /// -1 means no limit.
    QUEUED_MAX_REQUEST_BYTES: "queued.max.request.bytes", Long(-1), "268435456";
    /// The maximum number of client connections. With a listener's prefix, the maximum for that listener. It is lowered
    /// if the limit on open files does not leave enough for it.
    MAX_CONNECTIONS: "max.connections", Int(0), "2147483647";
    /// The maximum number of client connections from one IP address.
    MAX_CONNECTIONS_PER_IP: "max.connections.per.ip", Int(0), "2147483647";
    /// Replacements for max.connections.per.ip for particular hosts, as HOST:COUNT.
    MAX_CONNECTIONS_OVERRIDES: "max.connections.per.ip.overrides", Text, "";
    /// The maximum number of new client connections per second. With a listener's prefix, the maximum for that
    /// listener. Further connections are delayed for up to a second, and then closed.
    MAX_CONNECTION_RATE: "max.connection.creation.rate", Int(0), "2147483647";
    /// How long a client's connection may be idle before it is closed. A negative value means no limit.
    CONNECTIONS_MAX_IDLE_MS: "connections.max.idle.ms", Long(-1), "600000";
    /// The maximum number of bytes that one Fetch returns, unless a single batch is larger.
    FETCH_MAX_BYTES: "fetch.max.bytes", Int(1024), "57671680";
    /// How many incremental fetch sessions are kept.
    FETCH_SESSION_SLOTS: "max.incremental.fetch.session.cache.slots", Int(0), "1000";
    /// The maximum number of partitions in one page of a DescribeTopicPartitions response.
    PARTITION_PAGE_LIMIT: "max.request.partition.size.limit", Int(1), "2000";
    /// The maximum number of partitions in the cluster. The value in the active controller's file applies.
    MAX_PARTITIONS: "max.partitions", Int(1), "1000000";
    /// The maximum number of groups in one partition of __consumer_offsets.
    MAX_GROUPS: "max.groups.per.partition", Int(1), "20000";
    /// The maximum number of members, over all groups, in one partition of __consumer_offsets.
    MAX_MEMBERS: "max.members.per.partition", Int(1), "20000";
    /// The maximum number of transactional ids in one partition of __transaction_state.
    MAX_TRANSACTIONAL_IDS: "max.transactional.ids.per.partition", Int(1), "100000";
    /// The maximum number of idempotent producers that one partition remembers. At the limit, producers that have been
    /// idle for five minutes are forgotten to make room.
    MAX_PRODUCERS: "max.producers.per.partition", Int(1), "100000";
    /// The maximum size of the metrics that a client pushes at once, before they are decompressed.
    TELEMETRY_MAX_BYTES: "telemetry.max.bytes", Int(1), "1048576";
    /// The number of quota windows. A client may burst ahead of a byte-rate or request-time quota by this many windows,
    /// minus one.
    QUOTA_WINDOWS: "quota.window.num", Int(1), "11";
    /// The length of each of the windows counted by quota.window.num.
    QUOTA_WINDOW_SECONDS: "quota.window.size.seconds", Int(1), "1";
    /// The number of windows by which a client may burst ahead of its controller_mutation_rate quota.
    MUTATION_WINDOWS: "controller.quota.window.num", Int(1), "11";
    /// The length of each of the windows counted by controller.quota.window.num.
    MUTATION_WINDOW_SECONDS: "controller.quota.window.size.seconds", Int(1), "1";
}
