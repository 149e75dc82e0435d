# The chart narrows job="fleetgate" to its release. Every replica reports every cluster, so each
# rule folds the replicas into one alert.
groups:
- name: fleetgate
  rules:
  - alert: FleetgateDown
    expr: absent(fleetgate_caller_connections{job="fleetgate"})
    for: 5m
    labels: {severity: critical}
    annotations:
      summary: No fleetgate replica is being scraped.
      description: Check its pods, and that its NetworkPolicy admits Prometheus.

  - alert: FleetgateManagementClusterDown
    expr: min by (namespace, job) (fleetgate_management_up{job="fleetgate"}) == 0
    for: 2m
    labels: {severity: critical}
    annotations:
      summary: A fleetgate replica gets no answer from the management cluster.
      description: It sees no rotation and no deletion, and will soon refuse known callers. Its admin page has the cause.

  # Prometheus keeps a series' own `namespace` as `exported_namespace`. An outage of the whole
  # management cluster has its own alert.
  - alert: FleetgateSourceDown
    expr: |
      min by (namespace, job, source, exported_namespace) (fleetgate_source_up{job="fleetgate"}) == 0
      unless on (namespace, job) fleetgate_management_up{job="fleetgate"} == 0
    for: 3m
    labels: {severity: critical}
    annotations:
      summary: "fleetgate cannot read the {{ $labels.source }} source{{ with $labels.exported_namespace }} in namespace {{ . }}{{ end }}."
      description: Its new clusters get NotReady, and deleted ones are still served. The admin page has the cause, which is often fleetgate's RBAC.

  # The minimum, since a cluster that one replica cannot reach fails that replica's callers.
  - record: cluster:fleetgate_cluster_up:min
    expr: min by (namespace, job, cluster) (fleetgate_cluster_up{job="fleetgate"})

  - alert: FleetgateClusterDown
    expr: cluster:fleetgate_cluster_up:min{job="fleetgate"} == 0
    for: 5m
    labels: {severity: warning}
    annotations:
      summary: "{{ $labels.cluster }} is not healthy."
      description: "`fleetgate clusters {{ $labels.cluster }}` gives the failing stage and the remedy."

  - alert: FleetgateAgentMissing
    expr: sum by (namespace, job, cluster) (fleetgate_agent_tunnels{job="fleetgate"}) == 0
    for: 3m
    labels: {severity: warning}
    annotations:
      summary: "{{ $labels.cluster }} has no agent connected to any replica."
      description: The agent's log in that cluster has the cause, which is often its network, its token or the listener's certificate.

  # In whole numbers, since `avg` can round exactly three quarters down.
  - alert: FleetgateManyClustersDown
    expr: |
      count by (namespace, job) (cluster:fleetgate_cluster_up:min{job="fleetgate"} == 0) >= 3
      and 4 * sum by (namespace, job) (cluster:fleetgate_cluster_up:min{job="fleetgate"})
        < 3 * count by (namespace, job) (cluster:fleetgate_cluster_up:min{job="fleetgate"})
    for: 5m
    labels: {severity: critical}
    annotations:
      summary: "{{ $value }} clusters, over a quarter of the fleet, are not healthy."
      description: Look for one cause, such as DNS, egress or whatever renews their credentials.

  - record: cluster:fleetgate_credential_expiry_timestamp_seconds:min
    expr: min by (namespace, job, cluster) (fleetgate_credential_expiry_timestamp_seconds{job="fleetgate"})

  # Lifetimes run from minutes to years, so the longer one has gone unchanged, the earlier the notice.
  - alert: FleetgateCredentialNotRotating
    expr: |
      (
        cluster:fleetgate_credential_expiry_timestamp_seconds:min{job="fleetgate"}
          == cluster:fleetgate_credential_expiry_timestamp_seconds:min offset 5m
        and on (namespace, job, cluster) fleetgate_cluster_warning{reason=~"CredentialExpiring|CredentialExpired"}
      ) or (
        cluster:fleetgate_credential_expiry_timestamp_seconds:min{job="fleetgate"}
          == cluster:fleetgate_credential_expiry_timestamp_seconds:min offset 12h < time() + 3600
      ) or (
        cluster:fleetgate_credential_expiry_timestamp_seconds:min{job="fleetgate"}
          == cluster:fleetgate_credential_expiry_timestamp_seconds:min offset 7d < time() + 86400
      )
    labels: {severity: warning}
    annotations:
      summary: "The credential of {{ $labels.cluster }} ends at {{ $value | humanizeTimestamp }} and is not being renewed."
      description: Check the controller that writes its Secret, and whether the cluster is paused.

  # The value is the seconds left, or -1 if the token has no known end.
  - alert: FleetgateSveltosNotRenewing
    expr: |
      (
        cluster:fleetgate_credential_expiry_timestamp_seconds:min{job="fleetgate"} - time()
          or -max by (namespace, job, cluster) (fleetgate_cluster_warning{job="fleetgate"})
      ) and on (namespace, job, cluster) fleetgate_cluster_warning{job="fleetgate", reason="RenewalStopped"}
    for: 2m
    labels: {severity: warning}
    annotations:
      summary: "Sveltos has stopped renewing the token of {{ $labels.cluster }}{{ if gt $value 0.0 }}, which ends in {{ $value | humanizeDuration }}{{ end }}."
      description: >-
        The key that its SveltosCluster names is missing. After a new registration, run kubectl
        {{ reReplaceAll "sveltos/(.*)/(.*)" "-n $1 patch sveltoscluster $2" $labels.cluster }}
        --type merge -p '{"spec":{"kubeconfigKeyName":"kubeconfig"}}'

  - alert: FleetgateFallbackKey
    expr: max by (namespace, job, cluster) (fleetgate_cluster_warning{job="fleetgate", reason="FallbackKey"})
    for: 15m
    labels: {severity: warning}
    annotations:
      summary: "{{ $labels.cluster }} runs on a fallback key of its Secret."
      description: The key that should be in use is missing, expired or rejected. Other readers of the Secret may be failing.

  # Soon, since the last good version serves only for upstream.keepLastGoodFor.
  - alert: FleetgateLastGoodSecret
    expr: max by (namespace, job, cluster) (fleetgate_cluster_warning{job="fleetgate", reason="LastGoodSecret"})
    for: 2m
    labels: {severity: warning}
    annotations:
      summary: "{{ $labels.cluster }} runs on an earlier version of its Secret."
      description: The Secret is unusable. Repair it before that version's time is up, and before a replica restarts.

  - alert: FleetgateRenewalFailing
    expr: max by (namespace, job, cluster) (fleetgate_cluster_warning{job="fleetgate", reason="RenewalFailing"})
    for: 3m
    labels: {severity: warning}
    annotations:
      summary: "The credential of {{ $labels.cluster }} cannot be renewed."
      description: The old one serves until it expires. The cluster's health has the error.

  - alert: FleetgateClusterIdentityChanged
    expr: max by (namespace, job, cluster) (fleetgate_cluster_warning{job="fleetgate", reason="IdentityChanged"})
    labels: {severity: warning}
    annotations:
      summary: "{{ $labels.cluster }} leads to another cluster than before."
      description: Unless the cluster was rebuilt, its Secret or its DNS name points at the wrong one.

  # A source that is down gives all its clusters this warning, and has its own alert.
  - alert: FleetgateSecretUnreadable
    expr: |
      max by (namespace, job, cluster) (fleetgate_cluster_warning{job="fleetgate", reason="SourceDown"})
      unless on (namespace, job) fleetgate_source_up{job="fleetgate"} == 0
    for: 3m
    labels: {severity: warning}
    annotations:
      summary: "fleetgate cannot read the changed Secret of {{ $labels.cluster }}."
      description: An earlier version is in use. The cluster's health has the error.

  - alert: FleetgateClusterAccessLost
    expr: max by (namespace, job, cluster) (fleetgate_cluster_warning{job="fleetgate", reason="AccessLost"})
    for: 5m
    labels: {severity: warning}
    annotations:
      summary: "The credential of {{ $labels.cluster }} has lost rights that it had."
      description: Check its RBAC in the managed cluster.

  - alert: FleetgateMemoryBudgetExceeded
    expr: sum by (namespace, job) (increase(fleetgate_memory_drops_total{job="fleetgate", part="shared"}[10m])) > 0
    labels: {severity: warning}
    annotations:
      summary: fleetgate is ending watches or connections to stay within its memory budget.
      description: Look for a caller that has stopped reading, or raise the pod's memory limit.

  - alert: FleetgateRequestsFailing
    expr: |
      (sum by (namespace, job) (rate(fleetgate_requests_total{job="fleetgate", code=~"5.."}[5m])) > 0.1)
      / sum by (namespace, job) (rate(fleetgate_requests_total{job="fleetgate"}[5m])) > 0.05
    for: 10m
    labels: {severity: warning}
    annotations:
      summary: "{{ $value | humanizePercentage }} of requests get a server error."
      description: fleetgate_requests_total says for which clusters.

  # Callers' own mistakes are left out, and so are retries against a cluster that is down or gone.
  - alert: FleetgateErrors
    expr: |
      sum by (namespace, job, reason) (rate(fleetgate_errors_total{
        job="fleetgate",
        reason=~"AuthUnavailable|BadUpstream|BudgetUnavailable|CredentialRejected|Loop|NotReady|OutcomeUnknown|TooManyRequests|WrongCluster"
      }[5m])) > 0.1
    for: 10m
    labels: {severity: warning}
    annotations:
      summary: "fleetgate keeps refusing requests with {{ $labels.reason }}."
      description: Each reply's message names the cause and the remedy.

  # Soon, since stale answers serve only for management.staleAnswersFor.
  - alert: FleetgateReviewsFailing
    expr: sum by (namespace, job) (rate(fleetgate_review_cache_stale_total{job="fleetgate"}[2m])) > 0
    for: 3m
    labels: {severity: critical}
    annotations:
      summary: The management cluster does not answer fleetgate's reviews.
      description: New callers are refused, and known ones soon will be. Check its API server, and fleetgate's RBAC.

  - alert: FleetgateAuditLinesDropped
    expr: sum by (namespace, job) (increase(fleetgate_audit_dropped_total{job="fleetgate"}[10m])) > 0
    labels: {severity: warning}
    annotations:
      summary: fleetgate is losing audit lines.
      description: The sink is slow or failing. Repair it, or raise audit.queue.

  - alert: FleetgateDeletionBudgetExceeded
    expr: max by (namespace, job, budget, lock) (fleetgate_lock{job="fleetgate", budget!=""}) > 0
    labels: {severity: critical}
    annotations:
      summary: "A caller went over the deletion budget {{ $labels.budget }}, and the lock {{ $labels.lock }} stops its deletions."
      description: "`fleetgate locks` shows the caller. Mend the cause and run `fleetgate unlock`, or run `fleetgate approve` if the deletions are meant."

  - alert: FleetgateLocksNotWatched
    expr: min by (namespace, job) (fleetgate_locks_up{job="fleetgate"}) == 0
    for: 5m
    labels: {severity: warning}
    annotations:
      summary: A replica cannot watch locks and deletion budgets, so it would not obey a new one.
      description: Those that it has read stay in force. Its log has the cause, which is often its RBAC.

  # The rest are about `fleetgate publish`, and never fire without it.
  - alert: FleetgatePublishHeldBack
    expr: max by (namespace, job, target, change) (fleetgate_publish_held_back{job="fleetgate"}) > 0
    for: 1m
    labels: {severity: warning}
    annotations:
      summary: "{{ $value }} pointers of the target {{ $labels.target }} have a change held back: {{ $labels.change }}."
      description: Check that it is meant, since it may uninstall add-ons. The publisher's log has each cluster and the cause, which is usually prune.maxPerHour.

  - alert: FleetgatePointersPaused
    expr: max by (namespace, job, target) (fleetgate_publish_pointers{job="fleetgate", state="paused"}) > 0
    for: 1m
    labels: {severity: warning}
    annotations:
      summary: "{{ $value }} pointers of the target {{ $labels.target }} are paused, since their clusters have lost the label fleetgate.dev/handed-over."
      description: Set it to true again, or to pending to move the cluster back. The publisher's log has each cluster.

  - alert: FleetgatePublishBlind
    expr: min by (namespace, job, watch) (fleetgate_publish_watch_up{job="fleetgate"}) == 0
    for: 5m
    labels: {severity: warning}
    annotations:
      summary: "The publisher cannot read {{ $labels.watch }}."
      description: Those pointers stay as they are, and new clusters get none. Its log has the cause.

  - alert: FleetgatePublishNoLeader
    expr: max by (namespace, job) (fleetgate_publish_leader{job="fleetgate"}) == 0
    for: 5m
    labels: {severity: warning}
    annotations:
      summary: No publisher holds the Lease, so no pointer is kept current.
      description: Its log has the cause, which is often its RBAC.

  - alert: FleetgatePointersNotCurrent
    expr: max by (namespace, job, target, state) (fleetgate_publish_pointers{job="fleetgate", state=~"conflict|failed|stale"}) > 0
    for: 15m
    labels: {severity: warning}
    annotations:
      summary: "{{ $value }} pointers of the target {{ $labels.target }} are in the state {{ $labels.state }}."
      description: The publisher's log has each cluster and the cause.
