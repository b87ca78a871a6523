# Alerting rules for Prometheus. They assume one scrape job for each cluster, with a name that begins with floodmark.
groups:
  - name: floodmark
    rules:
      - alert: FloodmarkNodeDown
        expr: up{job=~"floodmark.*"} == 0 or floodmark_ready == 0
        for: 2m
        labels: { severity: warning }
        annotations: { summary: "{{ $labels.instance }} does not answer, or is not ready." }
      - alert: FloodmarkNoController
        expr: max by (job) (floodmark_quorum_has_controller) == 0
        for: 1m
        labels: { severity: critical }
        annotations: { summary: "{{ $labels.job }} has no controller, so no partition can fail over." }
      # The cluster-wide rules ignore nodes that are not ready, because those may have stale metadata.
      - alert: FloodmarkOfflinePartitions
        expr: max by (job) (floodmark_cluster_offline_partitions and floodmark_ready == 1) > 0
        for: 1m
        labels: { severity: critical }
        annotations: { summary: "Partitions with no leader: {{ $value }}." }
      - alert: FloodmarkUnderMinIsr
        expr: max by (job) (floodmark_cluster_under_min_isr_partitions and floodmark_ready == 1) > 0
        for: 1m
        labels: { severity: critical }
        annotations: { summary: "Partitions that refuse acks=all: {{ $value }}." }
      - alert: FloodmarkUnderReplicated
        expr: max by (job) (floodmark_cluster_under_replicated_partitions and floodmark_ready == 1) > 0
        for: 10m
        labels: { severity: warning }
        annotations: { summary: "Partitions with a replica out of sync: {{ $value }}." }
      - alert: FloodmarkInternalTopicShortOfReplicas
        expr: |
          max by (job, topic) (
            floodmark_cluster_internal_partitions_short_of_replicas and on (job, instance) floodmark_ready == 1
          ) > 0
        for: 10m
        labels: { severity: warning }
        annotations: { summary: "{{ $labels.topic }} has too few replicas; `floodmark health` says how to add them." }
      - alert: FloodmarkUncleanElection
        expr: max by (job) (increase(floodmark_cluster_elections_total{kind="unclean"}[10m])) > 0
        labels: { severity: critical }
        annotations: { summary: "{{ $labels.job }} has elected a leader that may lack committed records." }
      - alert: FloodmarkDirectoryFailed
        expr: floodmark_directory_failed == 1
        labels: { severity: critical }
        annotations: { summary: "{{ $labels.path }} on {{ $labels.instance }} has failed." }
      - alert: FloodmarkLogDamaged
        expr: floodmark_log_damaged_replicas > 0
        for: 1m
        labels: { severity: critical }
        annotations: { summary: "{{ $labels.instance }} has damage that no other replica has repaired. Run floodmark health." }
      # The long delay is there because a repair also quarantines data for as long as it runs.
      - alert: FloodmarkDataKeptAside
        expr: floodmark_log_kept_aside_bytes > 0
        for: 30m
        labels: { severity: warning }
        annotations: { summary: "{{ $labels.instance }} holds quarantined data. Run floodmark health." }
      - alert: FloodmarkSyncOverdue
        expr: floodmark_log_unsynced_age_seconds > 15
        for: 1m
        labels: { severity: critical }
        annotations: { summary: "A write on {{ $labels.instance }} has waited {{ $value }} s to be flushed." }
      - alert: FloodmarkDiskHangs
        expr: floodmark_disks_unresponsive == 1
        for: 2m
        labels: { severity: critical }
        annotations: { summary: "A disk of {{ $labels.instance }} does not answer." }
      - alert: FloodmarkDiskNearlyFull
        expr: floodmark_directory_usable_bytes / floodmark_directory_size_bytes < 0.1
        for: 5m
        labels: { severity: warning }
        annotations: { summary: "{{ $labels.path }} on {{ $labels.instance }} has under 10% free." }
      - alert: FloodmarkDeadLettersWait
        expr: floodmark_share_dead_letters_blocked_seconds > 300
        labels: { severity: warning }
        annotations: { summary: "Dead letters of group {{ $labels.group }} cannot be written. Run floodmark health." }
      - alert: FloodmarkGroupFallsBehind
        expr: |
          sum by (job, group) (floodmark_group_lag) > 10000
          and sum by (job, group) (floodmark_group_lag) > sum by (job, group) (floodmark_group_lag offset 15m)
        for: 15m
        labels: { severity: warning }
        annotations: { summary: "The lag of group {{ $labels.group }} keeps growing." }
