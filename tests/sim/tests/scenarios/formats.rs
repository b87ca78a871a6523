//! Rolling a later release through a cluster.

use floodmark_sim::Cluster;
use floodmark_wire::FormatLevel;
use tokio::time::sleep;

use crate::on_cluster;
use crate::requests::*;

async fn restart_with(cluster: &mut Cluster, id: i32, newest_format: i16) {
    cluster.stop(id).await;
    cluster.install_release(id, newest_format);
    cluster.start(id);
}

async fn raise(cluster: &Cluster, level: i16) -> Result<(), String> {
    cluster.client().raise_format(FormatLevel(level), false).await.map_err(|error| error.to_string())
}

#[test]
fn the_format_level_rises_only_once_every_node_understands_it_and_then_keeps_older_releases_out() {
    on_cluster(4, &[], async |cluster| {
        create(cluster, &[&[1, 3, 4]]).await;
        for id in 1..=4 {
            let refusal = raise(cluster, 2).await.unwrap_err();
            assert!(refusal.contains(&format!(" {id} understands only up to 1")), "{refusal}");
            restart_with(cluster, id, 2).await;
            cluster.until_all_active().await;
        }
        restart_with(cluster, 3, 1).await;
        cluster.until_all_active().await;
        restart_with(cluster, 3, 2).await;
        cluster.until_all_active().await;
        raise(cluster, 2).await.unwrap();
        assert!(raise(cluster, 1).await.unwrap_err().contains("never goes down"));
        assert_eq!(cluster.client().format_levels().await.unwrap(), Some((FormatLevel(2), FormatLevel(2))));

        sleep(A_WHILE).await;
        for id in [3, 4] {
            restart_with(cluster, id, 1).await;
            let reason = cluster.failure(id).await;
            assert!(
                reason.contains("the cluster is at format level 2, and this release understands up to 1"),
                "{reason}"
            );
        }
    });
}
