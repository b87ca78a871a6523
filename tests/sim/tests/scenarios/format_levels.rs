//! Rolling upgrades: raising the cluster's format level, and refusing nodes of an incompatible release.

use bytes::Bytes;
use floodmark_host::Address;
use floodmark_sim::{CONTROLLER_PORT, Cluster, simulate};
use floodmark_wire::{FormatLevel, FrameReader};
use tokio::time::sleep;

use crate::helpers::*;
use crate::on_cluster;

/// The first byte of a handshake response that accepts the connection.
const HANDSHAKE_ACCEPTED: u8 = 0;

async fn restart_with_release(cluster: &mut Cluster, id: i32, newest_format: i16) {
    cluster.stop(id).await;
    cluster.install_release(id, newest_format);
    cluster.start(id);
}

async fn raise_format_level(cluster: &Cluster, level: i16) -> Result<(), String> {
    cluster.client().raise_format_level(FormatLevel(level), false).await.map_err(|error| error.to_string())
}

#[test]
fn the_format_level_rises_only_once_every_node_understands_it_and_then_keeps_older_releases_out() {
    on_cluster(4, &[], async |cluster| {
        create_topic(cluster, &[&[1, 3, 4]]).await;
        for id in 1..=4 {
            let refusal = raise_format_level(cluster, 2).await.unwrap_err();
            assert!(refusal.contains(&format!(" {id} understands only up to 1")), "{refusal}");
            restart_with_release(cluster, id, 2).await;
            cluster.wait_until_all_active().await;
        }
        restart_with_release(cluster, 3, 1).await;
        cluster.wait_until_all_active().await;
        restart_with_release(cluster, 3, 2).await;
        cluster.wait_until_all_active().await;
        raise_format_level(cluster, 2).await.unwrap();
        assert!(raise_format_level(cluster, 1).await.unwrap_err().contains("never goes down"));
        assert_eq!(cluster.client().fetch_format_levels().await.unwrap(), Some((FormatLevel(2), FormatLevel(2))));

        sleep(SETTLE_TIME).await;
        for id in [3, 4] {
            restart_with_release(cluster, id, 1).await;
            let reason = cluster.wait_for_failure(id).await;
            assert!(
                reason.contains("the cluster is at format level 2, and this release understands up to 1"),
                "{reason}"
            );
        }
    });
}

#[test]
fn a_node_that_sends_no_protocol_number_is_refused_whichever_side_connects() {
    on_cluster(1, &[], async |cluster| {
        // The handshake of protocol 1: its magic bytes, format levels 1 and 1, no cluster id, and the control channel.
        let hello = b"\0\0\0\x08\xff\xffFM\x02\x02\0\0";
        let mut socket = cluster.client_host.network.connect(&Address::new("n1", CONTROLLER_PORT)).await.unwrap();
        socket.writer.send(Bytes::from_static(hello).into()).await.unwrap();
        let mut frames = FrameReader::new(socket.reader, 1024);
        assert_ne!(frames.next().await.unwrap()[0], HANDSHAKE_ACCEPTED);
        assert!(frames.next().await.is_err());
        assert!(cluster.world.log.contains("is refused: it speaks protocol 1 between nodes"));
    });
    simulate(1, async |world| {
        let mut cluster = Cluster::new(&world, 4, &[("controller.quorum.voters", "1@client:9093")]);
        let mut listener = cluster.client_host.network.listen(&Address::new("client", CONTROLLER_PORT)).await.unwrap();
        cluster.start(4);
        let mut socket = listener.accept().await.unwrap();
        let mut frames = FrameReader::new(socket.reader, 1024);
        frames.next().await.unwrap();
        socket.writer.send(Bytes::from_static(&[0, 0, 0, 1, HANDSHAKE_ACCEPTED]).into()).await.unwrap();
        assert!(frames.next().await.is_err());
        assert!(world.log.contains("the node at client is refused: it speaks protocol 1 between nodes"));
    });
}
