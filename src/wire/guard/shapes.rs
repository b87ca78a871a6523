//! The layout ("shape") of each message, in just enough detail to find its counts, lengths and error codes.
//!
//! An entry reads `Request: [request fields] => [response fields]`, with the fields in wire order. `all`, `since`,
//! `until` and `within` give the versions that have a field, bounds included. `each!` is an array of structs.
//!
//! `tests/guard.rs` checks every shape against `kafka-protocol` at every version.

use kafka_protocol::messages::*;

use super::{Field, FieldKind, Guarded, Visitor};

const BOOL: FieldKind = FieldKind::Fixed(1);
const I8: FieldKind = FieldKind::Fixed(1);
const I16: FieldKind = FieldKind::Fixed(2);
const I32: FieldKind = FieldKind::Fixed(4);
const I64: FieldKind = FieldKind::Fixed(8);
const UUID: FieldKind = FieldKind::Fixed(16);
const ERROR: FieldKind = FieldKind::ErrorCode;
const STR: FieldKind = FieldKind::String;
const BYTES: FieldKind = FieldKind::Bytes;
const I32S: FieldKind = FieldKind::Array(&I32);
const I16S: FieldKind = FieldKind::Array(&I16);
const STRS: FieldKind = FieldKind::Array(&STR);

const fn within(first_version: i16, last_version: i16, kind: FieldKind) -> Field {
    Field { kind, first_version, last_version, tag: None }
}

const fn all(kind: FieldKind) -> Field {
    within(0, i16::MAX, kind)
}

const fn since(version: i16, kind: FieldKind) -> Field {
    within(version, i16::MAX, kind)
}

const fn until(version: i16, kind: FieldKind) -> Field {
    within(0, version, kind)
}

const fn tagged(tag: u32, field: Field) -> Field {
    Field { tag: Some(tag), ..field }
}

/// An array of structs.
macro_rules! each {
    ($($field:expr),* $(,)?) => { FieldKind::Array(&const { FieldKind::Struct(&const { [$($field),*] }) }) };
}

/// A single nested struct.
macro_rules! one {
    ($($field:expr),* $(,)?) => { FieldKind::Struct(&const { [$($field),*] }) };
}

/// Implements [`Guarded`] for each listed request, and defines `visit_all`.
macro_rules! shapes {
    ($($request:ident: $request_fields:tt => $response_fields:tt)*) => {
        $(impl Guarded for $request {
            const REQUEST: &[Field] = &$request_fields;
            const RESPONSE: &[Field] = &$response_fields;
        })*

        /// Calls `visitor` once for every API that has a shape.
        pub fn visit_all(visitor: &mut impl Visitor) {
            $(visitor.visit::<$request>();)*
        }
    };
}

const LEADER_HINT: FieldKind = one![all(I32), all(I32)];
const ENDPOINTS: FieldKind = each![all(I32), all(STR), all(I32), all(STR)];
const PAGE_CURSOR: FieldKind = FieldKind::Optional(&[all(STR), all(I32)]);
const TOPIC_PARTITIONS: FieldKind = each![all(STR), all(I32S)];
const COMMITTED_OFFSETS: FieldKind =
    each![until(9, STR), since(10, UUID), all(each![all(I32), all(I64), since(5, I32), all(STR), all(ERROR)])];
const ASSIGNED: FieldKind = each![all(UUID), all(I32S)];
const DESCRIBED_ASSIGNMENT: FieldKind = one![all(each![all(UUID), all(STR), all(I32S)])];
const ACKNOWLEDGEMENTS: FieldKind =
    each![all(UUID), all(each![all(I32), all(each![all(I64), all(I64), all(FieldKind::Array(&I8))])])];
const ALTERED: FieldKind = each![all(ERROR), all(STR), all(I8), all(STR)];
const PARTITION_ERRORS: FieldKind = each![all(STR), all(each![all(I32), all(ERROR)])];
const ACLS: FieldKind = each![all(I8), all(STR), all(I8), all(STR), all(STR), all(I16)];
const QUOTA_ENTITY: FieldKind = each![all(STR), all(STR)];
const QUORUM_REPLICAS: FieldKind = each![all(I32), since(2, UUID), all(I64), since(1, I64), since(1, I64)];
const PRINCIPALS: FieldKind = each![all(STR), all(STR)];
const KEYS_AND_VALUES: FieldKind = each![all(STR), all(STR)];
const USER_ENDPOINT: &[Field] = &[all(STR), all(I16)];
const TASKS: FieldKind = each![all(STR), all(I32S)];
const TASKS_BY_ROLE: FieldKind = one![all(TASKS), all(TASKS), all(TASKS)];
const TASK_OFFSETS: FieldKind = each![all(STR), all(I32), all(I64)];
const INTERNAL_TOPICS: FieldKind = each![all(STR), all(I32), all(I16), all(KEYS_AND_VALUES)];
const TOPOLOGY_NODE: FieldKind = one![all(STR), all(I8), all(STRS), all(STR), all(STRS), all(STRS)];
const TOPOLOGY_DESCRIPTION: &[Field] =
    &[all(each![all(STR), all(FieldKind::Array(&TOPOLOGY_NODE))]), all(each![all(TOPOLOGY_NODE), all(TOPOLOGY_NODE)])];

shapes! {
    ApiVersionsRequest: [since(3, STR), since(3, STR), since(5, STR), since(5, I32)] => [
        all(ERROR), all(each![all(I16), all(I16), all(I16)]), since(1, I32),
        tagged(0, all(each![all(STR), all(I16), all(I16)])), tagged(1, all(I64)),
        tagged(2, all(each![all(STR), all(I16), all(I16)])), tagged(3, all(BOOL)),
    ]
    MetadataRequest: [all(each![since(10, UUID), all(STR)]), since(4, BOOL), within(8, 10, BOOL), since(8, BOOL)] => [
        since(3, I32), all(each![all(I32), all(STR), all(I32), since(1, STR)]), since(2, STR), since(1, I32),
        all(each![
            all(ERROR), all(STR), since(10, UUID), since(1, BOOL),
            all(each![all(ERROR), all(I32), all(I32), since(7, I32), all(I32S), all(I32S), since(5, I32S)]),
            since(8, I32),
        ]),
        within(8, 10, I32), since(13, ERROR),
    ]
    ProduceRequest: [
        all(STR), all(I16), all(I32), all(each![until(12, STR), since(13, UUID), all(each![all(I32), all(BYTES)])]),
    ] => [
        all(each![until(12, STR), since(13, UUID), all(each![
            all(I32), all(ERROR), all(I64), all(I64), since(5, I64), since(8, each![all(I32), all(STR)]), since(8, STR),
            tagged(0, since(10, LEADER_HINT)),
        ])]),
        all(I32), tagged(0, since(10, ENDPOINTS)),
    ]
    FetchRequest: [
        until(14, I32), all(I32), all(I32), all(I32), all(I8), since(7, I32), since(7, I32),
        all(each![until(12, STR), since(13, UUID), all(each![
            all(I32), since(9, I32), all(I64), since(12, I32), since(5, I64), all(I32),
            tagged(0, since(17, UUID)), tagged(1, since(18, I64)),
        ])]),
        since(7, each![until(12, STR), since(13, UUID), all(I32S)]), since(11, STR),
        tagged(0, all(STR)), tagged(1, since(15, one![all(I32), all(I64)])),
    ] => [
        all(I32), since(7, ERROR), since(7, I32),
        all(each![until(12, STR), since(13, UUID), all(each![
            all(I32), all(ERROR), all(I64), all(I64), since(5, I64), all(each![all(I64), all(I64)]), since(11, I32),
            all(BYTES),
            tagged(0, all(one![all(I32), all(I64)])), tagged(1, all(LEADER_HINT)),
            tagged(2, all(one![all(I64), all(I32)])),
        ])]),
        tagged(0, since(16, ENDPOINTS)),
    ]
    ListOffsetsRequest: [
        all(I32), since(2, I8), all(each![all(STR), all(each![all(I32), since(4, I32), all(I64)])]), since(10, I32),
    ] => [
        since(2, I32), all(each![all(STR), all(each![all(I32), all(ERROR), all(I64), all(I64), since(4, I32)])]),
    ]
    OffsetForLeaderEpochRequest: [since(3, I32), all(each![all(STR), all(each![all(I32), all(I32), all(I32)])])] => [
        all(I32), all(each![all(STR), all(each![all(ERROR), all(I32), all(I32), all(I64)])]),
    ]
    CreateTopicsRequest: [
        all(each![all(STR), all(I32), all(I16), all(each![all(I32), all(I32S)]), all(each![all(STR), all(STR)])]),
        all(I32), all(BOOL),
    ] => [
        all(I32),
        all(each![
            all(STR), since(7, UUID), all(ERROR), all(STR), since(5, I32), since(5, I16),
            since(5, each![all(STR), all(STR), all(BOOL), all(I8), all(BOOL)]), tagged(0, all(ERROR)),
        ]),
    ]
    DeleteTopicsRequest: [since(6, each![all(STR), all(UUID)]), until(5, STRS), all(I32)] => [
        all(I32), all(each![all(STR), since(6, UUID), all(ERROR), since(5, STR)]),
    ]
    CreatePartitionsRequest: [all(each![all(STR), all(I32), all(each![all(I32S)])]), all(I32), all(BOOL)] => [
        all(I32), all(each![all(STR), all(ERROR), all(STR)]),
    ]
    DescribeClusterRequest: [all(BOOL), since(1, I8), since(2, BOOL)] => [
        all(I32), all(ERROR), all(STR), since(1, I8), all(STR), all(I32),
        all(each![all(I32), all(STR), all(I32), all(STR), since(2, BOOL)]), all(I32),
    ]
    DescribeTopicPartitionsRequest: [all(each![all(STR)]), all(I32), all(PAGE_CURSOR)] => [
        all(I32),
        all(each![
            all(ERROR), all(STR), all(UUID), all(BOOL),
            all(each![all(ERROR), all(I32), all(I32), all(I32), all(I32S), all(I32S), all(I32S), all(I32S), all(I32S)]),
            all(I32),
        ]),
        all(PAGE_CURSOR),
    ]
    DescribeConfigsRequest: [all(each![all(I8), all(STR), all(STRS)]), all(BOOL), since(3, BOOL)] => [
        all(I32),
        all(each![all(ERROR), all(STR), all(I8), all(STR), all(each![
            all(STR), all(STR), all(BOOL), all(I8), all(BOOL), all(each![all(STR), all(STR), all(I8)]),
            since(3, I8), since(3, STR),
        ])]),
    ]
    IncrementalAlterConfigsRequest: [
        all(each![all(I8), all(STR), all(each![all(STR), all(I8), all(STR)])]), all(BOOL),
    ] => [
        all(I32), all(ALTERED),
    ]
    AlterConfigsRequest: [all(each![all(I8), all(STR), all(each![all(STR), all(STR)])]), all(BOOL)] => [
        all(I32), all(ALTERED),
    ]
    ListConfigResourcesRequest: [since(1, FieldKind::Array(&I8))] => [
        all(I32), all(ERROR), all(each![all(STR), since(1, I8)]),
    ]
    DeleteRecordsRequest: [all(each![all(STR), all(each![all(I32), all(I64)])]), all(I32)] => [
        all(I32), all(each![all(STR), all(each![all(I32), all(I64), all(ERROR)])]),
    ]
    ElectLeadersRequest: [since(1, I8), all(TOPIC_PARTITIONS), all(I32)] => [
        all(I32), since(1, ERROR), all(each![all(STR), all(each![all(I32), all(ERROR), all(STR)])]),
    ]
    DescribeQuorumRequest: [all(each![all(STR), all(each![all(I32)])])] => [
        all(ERROR), since(2, STR),
        all(each![all(STR), all(each![
            all(I32), all(ERROR), since(2, STR), all(I32), all(I32), all(I64),
            all(QUORUM_REPLICAS), all(QUORUM_REPLICAS),
        ])]),
        since(2, each![all(I32), all(each![all(STR), all(STR), all(I16)])]),
    ]
    InitProducerIdRequest: [all(STR), all(I32), since(3, I64), since(3, I16)] => [
        all(I32), all(ERROR), all(I64), all(I16),
    ]
    FindCoordinatorRequest: [until(3, STR), since(1, I8), since(4, STRS)] => [
        since(1, I32), until(3, ERROR), within(1, 3, STR), until(3, I32), until(3, STR), until(3, I32),
        since(4, each![all(STR), all(I32), all(STR), all(I32), all(ERROR), all(STR)]),
    ]
    JoinGroupRequest: [
        all(STR), all(I32), since(1, I32), all(STR), since(5, STR), all(STR), all(each![all(STR), all(BYTES)]),
        since(8, STR),
    ] => [
        since(2, I32), all(ERROR), all(I32), since(7, STR), all(STR), all(STR), since(9, BOOL), all(STR),
        all(each![all(STR), since(5, STR), all(BYTES)]),
    ]
    SyncGroupRequest: [
        all(STR), all(I32), all(STR), since(3, STR), since(5, STR), since(5, STR), all(each![all(STR), all(BYTES)]),
    ] => [
        since(1, I32), all(ERROR), since(5, STR), since(5, STR), all(BYTES),
    ]
    HeartbeatRequest: [all(STR), all(I32), all(STR), since(3, STR)] => [since(1, I32), all(ERROR)]
    LeaveGroupRequest: [all(STR), until(2, STR), since(3, each![all(STR), all(STR), since(5, STR)])] => [
        since(1, I32), all(ERROR), since(3, each![all(STR), all(STR), all(ERROR)]),
    ]
    OffsetCommitRequest: [
        all(STR), all(I32), all(STR), since(7, STR), until(4, I64),
        all(each![until(9, STR), since(10, UUID), all(each![all(I32), all(I64), since(6, I32), all(STR)])]),
    ] => [
        since(3, I32), all(each![until(9, STR), since(10, UUID), all(each![all(I32), all(ERROR)])]),
    ]
    OffsetFetchRequest: [
        until(7, STR), until(7, TOPIC_PARTITIONS),
        since(8, each![all(STR), since(9, STR), since(9, I32), all(each![until(9, STR), since(10, UUID), all(I32S)])]),
        since(7, BOOL),
    ] => [
        since(3, I32), until(7, COMMITTED_OFFSETS), within(2, 7, ERROR),
        since(8, each![all(STR), all(COMMITTED_OFFSETS), all(ERROR)]),
    ]
    OffsetDeleteRequest: [all(STR), all(each![all(STR), all(each![all(I32)])])] => [
        all(ERROR), all(I32), all(PARTITION_ERRORS),
    ]
    ListGroupsRequest: [since(4, STRS), since(5, STRS)] => [
        since(1, I32), all(ERROR), all(each![all(STR), all(STR), since(4, STR), since(5, STR)]),
    ]
    DescribeGroupsRequest: [all(STRS), since(3, BOOL)] => [
        since(1, I32),
        all(each![
            all(ERROR), since(6, STR), all(STR), all(STR), all(STR), all(STR),
            all(each![all(STR), since(4, STR), all(STR), all(STR), all(BYTES), all(BYTES)]), since(3, I32),
        ]),
    ]
    DeleteGroupsRequest: [all(STRS)] => [all(I32), all(each![all(STR), all(ERROR), since(3, STR)])]
    ConsumerGroupHeartbeatRequest: [
        all(STR), all(STR), all(I32), all(STR), all(STR), all(I32), all(STRS), since(1, STR), all(STR), all(ASSIGNED),
    ] => [
        all(I32), all(ERROR), all(STR), all(STR), all(I32), all(I32),
        all(FieldKind::Optional(&const { [all(ASSIGNED)] })),
    ]
    ConsumerGroupDescribeRequest: [all(STRS), all(BOOL)] => [
        all(I32),
        all(each![
            all(ERROR), all(STR), all(STR), all(STR), all(I32), all(I32), all(STR),
            all(each![
                all(STR), all(STR), all(STR), all(I32), all(STR), all(STR), all(STRS), all(STR),
                all(DESCRIBED_ASSIGNMENT), all(DESCRIBED_ASSIGNMENT), since(1, I8),
            ]),
            all(I32),
        ]),
    ]
    ShareGroupHeartbeatRequest: [all(STR), all(STR), all(I32), all(STR), all(STRS)] => [
        all(I32), all(ERROR), all(STR), all(STR), all(I32), all(I32),
        all(FieldKind::Optional(&const { [all(ASSIGNED)] })),
    ]
    ShareGroupDescribeRequest: [all(STRS), all(BOOL)] => [
        all(I32),
        all(each![
            all(ERROR), all(STR), all(STR), all(STR), all(I32), all(I32), all(STR),
            all(each![all(STR), all(STR), all(I32), all(STR), all(STR), all(STRS), all(DESCRIBED_ASSIGNMENT)]),
            all(I32),
        ]),
    ]
    ShareFetchRequest: [
        all(STR), all(STR), all(I32), all(I32), all(I32), all(I32), all(I32), all(I32), since(2, I8), since(2, BOOL),
        all(ACKNOWLEDGEMENTS), all(ASSIGNED),
    ] => [
        all(I32), all(ERROR), all(STR), all(I32),
        all(each![all(UUID), all(each![
            all(I32), all(ERROR), all(STR), all(ERROR), all(STR), all(LEADER_HINT), all(BYTES),
            all(each![all(I64), all(I64), all(I16)]),
        ])]),
        all(ENDPOINTS),
    ]
    ShareAcknowledgeRequest: [all(STR), all(STR), all(I32), since(2, BOOL), all(ACKNOWLEDGEMENTS)] => [
        all(I32), all(ERROR), all(STR), since(2, I32),
        all(each![all(UUID), all(each![all(I32), all(ERROR), all(STR), all(LEADER_HINT)])]),
        all(ENDPOINTS),
    ]
    DescribeShareGroupOffsetsRequest: [all(each![all(STR), all(TOPIC_PARTITIONS)])] => [
        all(I32),
        all(each![
            all(STR),
            all(each![
                all(STR), all(UUID), all(each![all(I32), all(I64), all(I32), since(1, I64), all(ERROR), all(STR)]),
            ]),
            all(ERROR), all(STR),
        ]),
    ]
    AlterShareGroupOffsetsRequest: [all(STR), all(each![all(STR), all(each![all(I32), all(I64)])])] => [
        all(I32), all(ERROR), all(STR), all(each![all(STR), all(UUID), all(each![all(I32), all(ERROR), all(STR)])]),
    ]
    DeleteShareGroupOffsetsRequest: [all(STR), all(each![all(STR)])] => [
        all(I32), all(ERROR), all(STR), all(each![all(STR), all(UUID), all(ERROR), all(STR)]),
    ]
    StreamsGroupHeartbeatRequest: [
        all(STR), all(STR), all(I32), all(I32), all(STR), all(STR), all(I32),
        all(FieldKind::Optional(&const { [all(I32), all(each![
            all(STR), all(STRS), all(STRS), all(INTERNAL_TOPICS), all(STRS), all(INTERNAL_TOPICS),
            all(each![all(I16S), all(I16S), all(I16S)]),
        ])] })),
        all(TASKS), all(TASKS), all(TASKS), all(STR), all(FieldKind::Optional(USER_ENDPOINT)), all(KEYS_AND_VALUES),
        all(TASK_OFFSETS), all(TASK_OFFSETS), all(BOOL),
    ] => [
        all(I32), all(ERROR), all(STR), all(STR), all(I32), all(I32), until(0, I32), all(I32), since(1, I64),
        all(each![all(I8), all(STR)]), all(TASKS), all(TASKS), all(TASKS), since(1, BOOL), all(I32),
        all(each![all(FieldKind::Struct(USER_ENDPOINT)), all(TOPIC_PARTITIONS), all(TOPIC_PARTITIONS)]),
    ]
    StreamsGroupDescribeRequest: [all(STRS), all(BOOL), since(1, BOOL)] => [
        all(I32),
        all(each![
            all(ERROR), all(STR), all(STR), all(STR), all(I32), all(I32),
            all(FieldKind::Optional(&const { [
                all(I32), all(each![all(STR), all(STRS), all(STRS), all(INTERNAL_TOPICS), all(INTERNAL_TOPICS)]),
            ] })),
            all(each![
                all(STR), all(I32), all(STR), all(STR), all(STR), all(STR), all(I32), all(STR),
                all(FieldKind::Optional(USER_ENDPOINT)), all(KEYS_AND_VALUES), all(TASK_OFFSETS), all(TASK_OFFSETS),
                all(TASKS_BY_ROLE), all(TASKS_BY_ROLE), all(BOOL),
            ]),
            all(I32), since(1, FieldKind::Optional(TOPOLOGY_DESCRIPTION)), since(1, I8), since(1, STR),
        ]),
    ]
    StreamsGroupTopologyDescriptionUpdateRequest: [
        all(STR), all(STR), all(I32), all(FieldKind::Struct(TOPOLOGY_DESCRIPTION)),
    ] => [
        all(I32), all(ERROR), all(STR),
    ]
    AddPartitionsToTxnRequest: [
        since(4, each![all(STR), all(I64), all(I16), all(BOOL), all(TOPIC_PARTITIONS)]),
        until(3, STR), until(3, I64), until(3, I16), until(3, TOPIC_PARTITIONS),
    ] => [
        all(I32), since(4, ERROR), since(4, each![all(STR), all(PARTITION_ERRORS)]), until(3, PARTITION_ERRORS),
    ]
    AddOffsetsToTxnRequest: [all(STR), all(I64), all(I16), all(STR)] => [all(I32), all(ERROR)]
    EndTxnRequest: [all(STR), all(I64), all(I16), all(BOOL)] => [all(I32), all(ERROR), since(5, I64), since(5, I16)]
    WriteTxnMarkersRequest: [
        all(each![all(I64), all(I16), all(BOOL), all(TOPIC_PARTITIONS), all(I32), since(2, I8)]),
    ] => [
        all(each![all(I64), all(PARTITION_ERRORS)]),
    ]
    TxnOffsetCommitRequest: [
        all(STR), all(STR), all(I64), all(I16), since(3, I32), since(3, STR), since(3, STR),
        all(each![until(5, STR), since(6, UUID), all(each![all(I32), all(I64), since(2, I32), all(STR)])]),
    ] => [
        all(I32), all(each![until(5, STR), since(6, UUID), all(each![all(I32), all(ERROR)])]),
    ]
    DescribeProducersRequest: [all(TOPIC_PARTITIONS)] => [
        all(I32),
        all(each![all(STR), all(each![
            all(I32), all(ERROR), all(STR), all(each![all(I64), all(I32), all(I32), all(I64), all(I32), all(I64)]),
        ])]),
    ]
    DescribeTransactionsRequest: [all(STRS)] => [
        all(I32),
        all(each![all(ERROR), all(STR), all(STR), all(I32), all(I64), all(I64), all(I16), all(TOPIC_PARTITIONS)]),
    ]
    ListTransactionsRequest: [all(STRS), all(FieldKind::Array(&I64)), since(1, I64), since(2, STR)] => [
        all(I32), all(ERROR), all(STRS), all(each![all(STR), all(I64), all(STR)]),
    ]
    AlterPartitionReassignmentsRequest: [
        all(I32), since(1, BOOL), all(each![all(STR), all(each![all(I32), all(I32S)])]),
    ] => [
        all(I32), since(1, BOOL), all(ERROR), all(STR),
        all(each![all(STR), all(each![all(I32), all(ERROR), all(STR)])]),
    ]
    ListPartitionReassignmentsRequest: [all(I32), all(TOPIC_PARTITIONS)] => [
        all(I32), all(ERROR), all(STR), all(each![all(STR), all(each![all(I32), all(I32S), all(I32S), all(I32S)])]),
    ]
    DescribeLogDirsRequest: [all(TOPIC_PARTITIONS)] => [
        all(I32), since(3, ERROR),
        all(each![
            all(ERROR), all(STR), all(each![all(STR), all(each![all(I32), all(I64), all(I64), all(BOOL)])]),
            since(4, I64), since(4, I64), since(5, BOOL),
        ]),
    ]
    AlterReplicaLogDirsRequest: [all(each![all(STR), all(TOPIC_PARTITIONS)])] => [all(I32), all(PARTITION_ERRORS)]
    UnregisterBrokerRequest: [all(I32)] => [all(I32), all(ERROR), all(STR)]
    UpdateFeaturesRequest: [all(I32), all(each![all(STR), all(I16), until(0, BOOL), since(1, I8)]), since(1, BOOL)] => [
        all(I32), all(ERROR), all(STR), until(1, each![all(STR), all(ERROR), all(STR)]),
    ]
    UnregisterControllerRequest: [all(I32)] => [all(I32), all(ERROR), all(STR)]
    AddRaftVoterRequest: [
        all(STR), all(I32), all(I32), all(UUID), all(each![all(STR), all(STR), all(I16)]), since(1, BOOL),
    ] => [
        all(I32), all(ERROR), all(STR),
    ]
    RemoveRaftVoterRequest: [all(STR), all(I32), all(UUID)] => [all(I32), all(ERROR), all(STR)]
    SaslHandshakeRequest: [all(STR)] => [all(ERROR), all(STRS)]
    SaslAuthenticateRequest: [all(BYTES)] => [all(ERROR), all(STR), all(BYTES), since(1, I64)]
    DescribeAclsRequest: [all(I8), all(STR), all(I8), all(STR), all(STR), all(I16)] => [
        all(I32), all(ERROR), all(STR),
        all(each![all(I8), all(STR), all(I8), all(each![all(STR), all(STR), all(I16)])]),
    ]
    CreateAclsRequest: [all(ACLS)] => [all(I32), all(each![all(ERROR), all(STR)])]
    DeleteAclsRequest: [all(ACLS)] => [
        all(I32),
        all(each![
            all(ERROR), all(STR),
            all(each![all(ERROR), all(STR), all(I8), all(STR), all(I8), all(STR), all(STR), all(I16)]),
        ]),
    ]
    DescribeClientQuotasRequest: [all(each![all(STR), all(I8), all(STR)]), all(BOOL)] => [
        all(I32), all(ERROR), all(STR), all(each![all(QUOTA_ENTITY), all(each![all(STR), all(I64)])]),
    ]
    AlterClientQuotasRequest: [all(each![all(QUOTA_ENTITY), all(each![all(STR), all(I64), all(BOOL)])]), all(BOOL)] => [
        all(I32), all(each![all(ERROR), all(STR), all(QUOTA_ENTITY)]),
    ]
    DescribeUserScramCredentialsRequest: [all(each![all(STR)])] => [
        all(I32), all(ERROR), all(STR), all(each![all(STR), all(ERROR), all(STR), all(each![all(I8), all(I32)])]),
    ]
    AlterUserScramCredentialsRequest: [
        all(each![all(STR), all(I8)]), all(each![all(STR), all(I8), all(I32), all(BYTES), all(BYTES)]),
    ] => [all(I32), all(each![all(STR), all(ERROR), all(STR)])]
    CreateDelegationTokenRequest: [since(3, STR), since(3, STR), all(PRINCIPALS), all(I64)] => [
        all(ERROR), all(STR), all(STR), since(3, STR), since(3, STR), all(I64), all(I64), all(I64), all(STR),
        all(BYTES), all(I32),
    ]
    RenewDelegationTokenRequest: [all(BYTES), all(I64)] => [all(ERROR), all(I64), all(I32)]
    ExpireDelegationTokenRequest: [all(BYTES), all(I64)] => [all(ERROR), all(I64), all(I32)]
    DescribeDelegationTokenRequest: [all(PRINCIPALS)] => [
        all(ERROR),
        all(each![
            all(STR), all(STR), since(3, STR), since(3, STR), all(I64), all(I64), all(I64), all(STR), all(BYTES),
            all(PRINCIPALS),
        ]),
        all(I32),
    ]
    GetTelemetrySubscriptionsRequest: [all(UUID)] => [
        all(I32), all(ERROR), all(UUID), all(I32), all(FieldKind::Array(&I8)), all(I32), all(I32), all(BOOL), all(STRS),
    ]
    PushTelemetryRequest: [all(UUID), all(I32), all(BOOL), all(I8), all(BYTES)] => [all(I32), all(ERROR)]
}
