rule_files: [../files/alerts.yaml]
evaluation_interval: 1m
tests:
- name: only the loss of every replica is an outage
  interval: 1m
  input_series:
  - {series: 'fleetgate_caller_connections{job="fleetgate", pod="a"}', values: 0x1 stale}
  - {series: 'fleetgate_caller_connections{job="fleetgate", pod="b"}', values: 0x9 stale}
  promql_expr_test:
  - {eval_time: 14m, expr: &firing 'count without (job, alertstate, severity) (ALERTS{alertstate="firing"})'}
  - eval_time: 15m
    expr: *firing
    exp_samples: [{labels: '{alertname="FleetgateDown"}', value: 1}]

- name: a cluster that any replica cannot use alerts once, and a blip does not
  interval: 1m
  input_series:
  - &scraped {series: 'fleetgate_caller_connections{job="fleetgate"}', values: 0x30}
  - {series: 'fleetgate_cluster_up{job="fleetgate", cluster="down", pod="a"}', values: 0x9}
  - {series: 'fleetgate_cluster_up{job="fleetgate", cluster="down", pod="b"}', values: 0x9}
  - {series: 'fleetgate_cluster_up{job="fleetgate", cluster="split", pod="a"}', values: 1x9}
  - {series: 'fleetgate_cluster_up{job="fleetgate", cluster="split", pod="b"}', values: 0x9}
  - {series: 'fleetgate_cluster_up{job="fleetgate", cluster="blip", pod="a"}', values: 1 1 1 1 0x3 1}
  promql_expr_test:
  - eval_time: 7m
    expr: *firing
    exp_samples:
    - {labels: '{alertname="FleetgateClusterDown", cluster="down"}', value: 1}
    - {labels: '{alertname="FleetgateClusterDown", cluster="split"}', value: 1}

- name: many clusters are three or more, and over a quarter
  interval: 1m
  input_series:
  - {series: 'fleetgate_cluster_up{job="fleetgate", cluster="1"}', values: 0x20}
  - {series: 'fleetgate_cluster_up{job="fleetgate", cluster="2"}', values: 0x20}
  - {series: 'fleetgate_cluster_up{job="fleetgate", cluster="3"}', values: 0x20}
  - {series: 'fleetgate_cluster_up{job="fleetgate", cluster="4"}', values: 1x9 0x10}
  - {series: 'fleetgate_cluster_up{job="fleetgate", cluster="5"}', values: 1x20}
  - {series: 'fleetgate_cluster_up{job="fleetgate", cluster="6"}', values: 1x20}
  - {series: 'fleetgate_cluster_up{job="fleetgate", cluster="7"}', values: 1x20}
  - {series: 'fleetgate_cluster_up{job="fleetgate", cluster="8"}', values: 1x20}
  - {series: 'fleetgate_cluster_up{job="fleetgate", cluster="9"}', values: 1x20}
  - {series: 'fleetgate_cluster_up{job="fleetgate", cluster="10"}', values: 1x20}
  - {series: 'fleetgate_cluster_up{job="fleetgate", cluster="11"}', values: 1x20}
  - {series: 'fleetgate_cluster_up{job="fleetgate", cluster="12"}', values: 1x20}
  alert_rule_test:
  - {eval_time: 9m, alertname: FleetgateManyClustersDown}
  - eval_time: 15m
    alertname: FleetgateManyClustersDown
    exp_alerts:
    - exp_labels: {job: fleetgate, severity: critical}
      exp_annotations:
        summary: 4 clusters, over a quarter of the fleet, are not healthy.
        description: Look for one cause, such as DNS, egress or whatever renews their credentials.

- name: a short token alerts only when it is near its end and has stopped changing
  interval: 1m
  input_series:
  - {series: 'fleetgate_credential_expiry_timestamp_seconds{job="fleetgate", cluster="stuck"}', values: 900x15}
  - {series: 'fleetgate_cluster_warning{job="fleetgate", cluster="stuck", reason="CredentialExpiring"}', values: _x12 1x3}
  - {series: 'fleetgate_credential_expiry_timestamp_seconds{job="fleetgate", cluster="brisk"}', values: 120+60x15}
  - {series: 'fleetgate_cluster_warning{job="fleetgate", cluster="brisk", reason="CredentialExpiring"}', values: 1x15}
  alert_rule_test:
  - {eval_time: 11m, alertname: FleetgateCredentialNotRotating}
  - eval_time: 12m
    alertname: FleetgateCredentialNotRotating
    exp_alerts:
    - exp_labels: {job: fleetgate, cluster: stuck, severity: warning}
      exp_annotations:
        summary: The credential of stuck ends at 1970-01-01 00:15:00 +0000 UTC and is not being renewed.
        description: Check the controller that writes its Secret, and whether the cluster is paused.

- name: each warning has its own patience, and a harmless one has no alert
  interval: 1m
  input_series:
  - *scraped
  - {series: 'fleetgate_cluster_warning{job="fleetgate", cluster="a", reason="FallbackKey"}', values: 1x15}
  - {series: 'fleetgate_cluster_warning{job="fleetgate", cluster="b", reason="LastGoodSecret"}', values: 1x15}
  - {series: 'fleetgate_cluster_warning{job="fleetgate", cluster="c", reason="IdentityChanged"}', values: 1x15}
  - {series: 'fleetgate_cluster_warning{job="fleetgate", cluster="d", reason="ManagementCluster"}', values: 1x15}
  - {series: 'fleetgate_cluster_warning{job="fleetgate", cluster="e", reason="RenewalFailing"}', values: 1x15}
  promql_expr_test:
  - eval_time: 2m
    expr: *firing
    exp_samples:
    - &lastGood {labels: '{alertname="FleetgateLastGoodSecret", cluster="b"}', value: 1}
    - &identity {labels: '{alertname="FleetgateClusterIdentityChanged", cluster="c"}', value: 1}
  - eval_time: 15m
    expr: *firing
    exp_samples:
    - *lastGood
    - *identity
    - {labels: '{alertname="FleetgateFallbackKey", cluster="a"}', value: 1}
    - {labels: '{alertname="FleetgateRenewalFailing", cluster="e"}', value: 1}

- name: the proxy's faults alert, and callers' mistakes and a few server errors do not
  interval: 1m
  input_series:
  - *scraped
  - {series: 'fleetgate_errors_total{job="fleetgate", reason="Loop"}', values: 0+60x30}
  - {series: 'fleetgate_errors_total{job="fleetgate", reason="BadUpstream"}', values: 0+1x30}
  - {series: 'fleetgate_errors_total{job="fleetgate", reason="Forbidden"}', values: 0+600x30}
  - {series: 'fleetgate_requests_total{job="fleetgate", code="503"}', values: 0+60x30}
  - {series: 'fleetgate_requests_total{job="fleetgate", code="404"}', values: 0+6000x12 72000+60x17}
  promql_expr_test:
  - eval_time: 12m
    expr: *firing
    exp_samples: [&loop {labels: '{alertname="FleetgateErrors", reason="Loop"}', value: 1}]
  - eval_time: 30m
    expr: *firing
    exp_samples: [*loop, {labels: '{alertname="FleetgateRequestsFailing"}', value: 1}]

- name: reviews alert when they keep failing, and the audit log at its first loss
  interval: 1m
  input_series:
  - *scraped
  - {series: 'fleetgate_review_cache_stale_total{job="fleetgate"}', values: 0 5x8 10+5x10}
  - {series: 'fleetgate_audit_dropped_total{job="fleetgate"}', values: 0x9 1x10}
  promql_expr_test:
  - {eval_time: 4m, expr: *firing}
  - eval_time: 13m
    expr: *firing
    exp_samples:
    - {labels: '{alertname="FleetgateReviewsFailing"}', value: 1}
    - {labels: '{alertname="FleetgateAuditLinesDropped"}', value: 1}

- name: a source that any replica cannot read alerts, but not beside an outage of the management cluster
  interval: 1m
  input_series:
  - *scraped
  - {series: 'fleetgate_source_up{job="fleetgate", source="capi", exported_namespace="team-b", pod="a"}', values: 1x20}
  - {series: 'fleetgate_source_up{job="fleetgate", source="capi", exported_namespace="team-b", pod="b"}', values: 0x20}
  - {series: 'fleetgate_source_up{job="fleetgate", source="secret", pod="a"}', values: 1 0 0 1x6 0x10}
  - {series: 'fleetgate_management_up{job="fleetgate", pod="a"}', values: 1x9 0x10}
  alert_rule_test:
  - {eval_time: 2m, alertname: FleetgateSourceDown}
  - eval_time: 4m
    alertname: FleetgateSourceDown
    exp_alerts:
    - exp_labels: {job: fleetgate, source: capi, exported_namespace: team-b, severity: critical}
      exp_annotations:
        summary: fleetgate cannot read the capi source in namespace team-b.
        description: Its new clusters get NotReady, and deleted ones are still served. The admin page has the cause, which is often fleetgate's RBAC.
  promql_expr_test:
  - eval_time: 15m
    expr: *firing
    exp_samples: [{labels: '{alertname="FleetgateManagementClusterDown"}', value: 1}]

- name: an unreadable Secret alerts only while the sources are up
  interval: 1m
  input_series:
  - *scraped
  - {series: 'fleetgate_cluster_warning{job="fleetgate", cluster="a", reason="SourceDown"}', values: 1x15}
  - {series: 'fleetgate_source_up{job="fleetgate", source="capi"}', values: 1x7 0x7}
  promql_expr_test:
  - {eval_time: 2m, expr: *firing}
  - eval_time: 5m
    expr: *firing
    exp_samples: [{labels: '{alertname="FleetgateSecretUnreadable", cluster="a"}', value: 1}]
  - eval_time: 14m
    expr: *firing
    exp_samples: [{labels: '{alertname="FleetgateSourceDown", source="capi"}', value: 1}]

- name: lost rights and dropped watches alert, and evicted strangers do not
  interval: 1m
  input_series:
  - *scraped
  - {series: 'fleetgate_cluster_warning{job="fleetgate", cluster="a", reason="AccessLost"}', values: 1x15}
  - {series: 'fleetgate_memory_drops_total{job="fleetgate", part="anonymous"}', values: 0+100x15}
  - {series: 'fleetgate_memory_drops_total{job="fleetgate", part="shared"}', values: 0x7 1x7}
  promql_expr_test:
  - {eval_time: 4m, expr: *firing}
  - eval_time: 10m
    expr: *firing
    exp_samples:
    - {labels: '{alertname="FleetgateClusterAccessLost", cluster="a"}', value: 1}
    - {labels: '{alertname="FleetgateMemoryBudgetExceeded"}', value: 1}

- name: the publisher alerts on what lasts, and not on a standby or a pointer that awaits its hand-over
  interval: 1m
  input_series:
  - *scraped
  - {series: 'fleetgate_publish_leader{job="fleetgate", pod="a"}', values: 1x19 0x10}
  - {series: 'fleetgate_publish_leader{job="fleetgate", pod="b"}', values: 0x30}
  - {series: 'fleetgate_publish_held_back{job="fleetgate", target="t", change="deletion"}', values: 3x19 0x10}
  - {series: 'fleetgate_publish_held_back{job="fleetgate", target="t", change="labels"}', values: 0x30}
  - {series: 'fleetgate_publish_watch_up{job="fleetgate", watch="down"}', values: 0x19 stale}
  - {series: 'fleetgate_publish_watch_up{job="fleetgate", watch="blip"}', values: 1x13 0x2 1x2 stale}
  - {series: 'fleetgate_publish_pointers{job="fleetgate", target="t", state="conflict"}', values: 1x19 0x10}
  - {series: 'fleetgate_publish_pointers{job="fleetgate", target="t", state="withheld"}', values: 9x19 0x10}
  - {series: 'fleetgate_publish_pointers{job="fleetgate", target="t", state="paused"}', values: 1x19 0x10}
  promql_expr_test:
  - eval_time: 16m
    expr: *firing
    exp_samples:
    - {labels: '{alertname="FleetgatePublishHeldBack", target="t", change="deletion"}', value: 1}
    - {labels: '{alertname="FleetgatePointersPaused", target="t"}', value: 1}
    - {labels: '{alertname="FleetgatePublishBlind", watch="down"}', value: 1}
    - {labels: '{alertname="FleetgatePointersNotCurrent", target="t", state="conflict"}', value: 1}
  - eval_time: 26m
    expr: *firing
    exp_samples: [{labels: '{alertname="FleetgatePublishNoLeader"}', value: 1}]

- name: an agent is missing only if no replica has a tunnel
  interval: 1m
  input_series:
  - *scraped
  - {series: 'fleetgate_agent_tunnels{job="fleetgate", cluster="gone", pod="a"}', values: 0x9}
  - {series: 'fleetgate_agent_tunnels{job="fleetgate", cluster="gone", pod="b"}', values: 0x9}
  - {series: 'fleetgate_agent_tunnels{job="fleetgate", cluster="elsewhere", pod="a"}', values: 0x9}
  - {series: 'fleetgate_agent_tunnels{job="fleetgate", cluster="elsewhere", pod="b"}', values: 1x9}
  promql_expr_test:
  - {eval_time: 2m, expr: *firing}
  - eval_time: 4m
    expr: *firing
    exp_samples: [{labels: '{alertname="FleetgateAgentMissing", cluster="gone"}', value: 1}]

- name: a budget's lock pages at once, a person's lock never, and a blind replica after a while
  interval: 1m
  input_series:
  - *scraped
  - {series: 'fleetgate_lock{job="fleetgate", budget="prod", lock="fleetgate/prod-1", pod="a"}', values: 1x2 stale}
  - {series: 'fleetgate_lock{job="fleetgate", budget="prod", lock="fleetgate/prod-1", pod="b"}', values: 1x2 stale}
  - {series: 'fleetgate_lock{job="fleetgate", lock="fleetgate/freeze", pod="a"}', values: 1x9}
  - {series: 'fleetgate_locks_up{job="fleetgate", pod="a"}', values: 1x9}
  - {series: 'fleetgate_locks_up{job="fleetgate", pod="b"}', values: 0x9}
  promql_expr_test:
  - eval_time: 0m
    expr: *firing
    exp_samples: [{labels: '{alertname="FleetgateDeletionBudgetExceeded", budget="prod", lock="fleetgate/prod-1"}', value: 1}]
  - eval_time: 6m
    expr: *firing
    exp_samples: [{labels: '{alertname="FleetgateLocksNotWatched"}', value: 1}]

- name: a renewal that Sveltos has stopped comes with the time left and the command
  interval: 1m
  input_series:
  - {series: 'fleetgate_cluster_warning{job="fleetgate", cluster="sveltos/team-a/edge", reason="RenewalStopped"}', values: 1x9}
  - {series: 'fleetgate_cluster_warning{job="fleetgate", cluster="sveltos/team-a/other", reason="FallbackKey"}', values: 1x9}
  - {series: 'fleetgate_credential_expiry_timestamp_seconds{job="fleetgate", cluster="sveltos/team-a/edge"}', values: 3000x9}
  alert_rule_test:
  - eval_time: 3m
    alertname: FleetgateSveltosNotRenewing
    exp_alerts:
    - exp_labels: {severity: warning, job: fleetgate, cluster: sveltos/team-a/edge}
      exp_annotations:
        summary: Sveltos has stopped renewing the token of sveltos/team-a/edge, which ends in 47m 0s.
        description: >-
          The key that its SveltosCluster names is missing. After a new registration, run kubectl
          -n team-a patch sveltoscluster edge --type merge -p '{"spec":{"kubeconfigKeyName":"kubeconfig"}}'
