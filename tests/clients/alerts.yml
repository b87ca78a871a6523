# promtool's unit test of deploy/alerts.yml. For ten minutes nothing may fire, although node 2 has stale metadata and
# some problems come and go. After that, every alert's condition holds.
rule_files: [../../deploy/alerts.yml]
tests:
  - interval: 1m
    input_series:
      - { series: 'up{job="floodmark", instance="1"}', values: 1x60 }
      - { series: 'up{job="floodmark", instance="3"}', values: 1x10 0x50 }
      - { series: 'up{job="other", instance="4"}', values: 0x60 }
      - { series: 'floodmark_ready{job="floodmark", instance="1"}', values: 1x60 }
      - { series: 'floodmark_ready{job="floodmark", instance="2"}', values: 1x8 0x52 }
      - { series: 'floodmark_quorum_has_controller{job="floodmark", instance="1"}', values: 1x10 0x50 }
      - { series: 'floodmark_quorum_has_controller{job="floodmark", instance="2"}', values: 0x60 }
      - { series: 'floodmark_cluster_offline_partitions{job="floodmark", instance="1"}', values: 0x10 1x50 }
      - { series: 'floodmark_cluster_offline_partitions{job="floodmark", instance="2"}', values: 0x8 5x52 }
      - { series: 'floodmark_cluster_under_min_isr_partitions{job="floodmark", instance="1"}', values: 0x10 1x50 }
      - { series: 'floodmark_cluster_under_replicated_partitions{job="floodmark", instance="1"}', values: 1x5 0x4 1x50 }
      - series: 'floodmark_cluster_internal_partitions_short_of_replicas{job="floodmark", instance="1", topic="__consumer_offsets"}'
        values: 50x5 0x4 50x50
      - { series: 'floodmark_cluster_elections_total{job="floodmark", instance="1", kind="clean"}', values: 0+1x60 }
      - { series: 'floodmark_cluster_elections_total{job="floodmark", instance="1", kind="unclean"}', values: 0x35 1x25 }
      - { series: 'floodmark_directory_failed{job="floodmark", instance="1", path="a"}', values: 0x10 1x50 }
      - { series: 'floodmark_log_damaged_replicas{job="floodmark", instance="1"}', values: 0x8 1 0 1x50 }
      - { series: 'floodmark_log_kept_aside_bytes{job="floodmark", instance="1"}', values: 500x60 }
      - { series: 'floodmark_log_unsynced_age_seconds{job="floodmark", instance="1"}', values: 5x10 40x50 }
      - { series: 'floodmark_disks_unresponsive{job="floodmark", instance="1"}', values: 0x8 1 0 1x50 }
      - { series: 'floodmark_directory_size_bytes{job="floodmark", instance="1", path="b"}', values: 100x60 }
      - { series: 'floodmark_directory_usable_bytes{job="floodmark", instance="1", path="b"}', values: 11x10 9x50 }
      - { series: 'floodmark_share_dead_letters_blocked_seconds{job="floodmark", group="g"}', values: 2x10 60+60x50 }
      - { series: 'floodmark_group_lag{job="floodmark", group="slow", partition="0"}', values: 0+1000x60 }
      - { series: 'floodmark_group_lag{job="floodmark", group="gaining", partition="0"}', values: 90000-1000x60 }
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"}
        eval_time: 10m
        exp_samples: []
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 40m
        exp_samples:
          - { labels: '{alertname="FloodmarkNodeDown"}', value: 2 }
          - { labels: '{alertname="FloodmarkNoController"}', value: 1 }
          - { labels: '{alertname="FloodmarkOfflinePartitions"}', value: 1 }
          - { labels: '{alertname="FloodmarkUnderMinIsr"}', value: 1 }
          - { labels: '{alertname="FloodmarkUnderReplicated"}', value: 1 }
          - { labels: '{alertname="FloodmarkInternalTopicShortOfReplicas"}', value: 1 }
          - { labels: '{alertname="FloodmarkUncleanElection"}', value: 1 }
          - { labels: '{alertname="FloodmarkDirectoryFailed"}', value: 1 }
          - { labels: '{alertname="FloodmarkLogDamaged"}', value: 1 }
          - { labels: '{alertname="FloodmarkDataKeptAside"}', value: 1 }
          - { labels: '{alertname="FloodmarkSyncOverdue"}', value: 1 }
          - { labels: '{alertname="FloodmarkDiskHangs"}', value: 1 }
          - { labels: '{alertname="FloodmarkDiskNearlyFull"}', value: 1 }
          - { labels: '{alertname="FloodmarkDeadLettersWait"}', value: 1 }
          - { labels: '{alertname="FloodmarkGroupFallsBehind"}', value: 1 }
