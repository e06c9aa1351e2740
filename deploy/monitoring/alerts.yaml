# Prometheus alerting rules. They expect pullgate to be scraped as a job whose name contains "pullgate".
# For the Prometheus Operator, put `groups` under the `spec` of a PrometheusRule.
groups:
  - name: pullgate
    rules:
      - alert: PullgateDown
        expr: up{job=~".*pullgate.*"} == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: '{{ $labels.instance }} does not answer. Runtimes fall back to the registries, if they may.'

      - alert: PullgateRequestsFailing
        expr: |
          sum by (job, instance) (rate(pullgate_requests_total{status="5xx"}[10m]))
            / sum by (job, instance) (rate(pullgate_requests_total{kind=~"manifest|blob"}[10m])) > 0.05
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: 'Over 5% of the requests to {{ $labels.instance }} fail. Its log names each URL tried.'

      - alert: PullgateEndpointDown
        expr: min by (job, endpoint) (pullgate_endpoint_up) == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: '{{ $labels.endpoint }} is down or rate limited. Run pullgate doctor.'

      # Docker Hub also denies names that do not exist, so only a lack of any success counts.
      - alert: PullgateEndpointDenies
        expr: |
          sum by (job, endpoint) (increase(pullgate_upstream_operations_total{result="denied", endpoint!="other"}[15m])) > 0
            unless sum by (job, endpoint) (increase(pullgate_upstream_operations_total{result="ok"}[15m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: '{{ $labels.endpoint }} denies every request. Its login may have been rotated: run pullgate doctor.'

      - alert: PullgateFallingBack
        expr: sum by (job, endpoint) (increase(pullgate_fallbacks_total[15m])) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: 'Pulls get past their first endpoint to {{ $labels.endpoint }}. Run pullgate explain --live on one.'

      # An image that does not exist fails at the registry too. One bypassed pull is enough: the node then has the image.
      - alert: PullgateBypassed
        expr: sum by (job, cause) (increase(pullgate_client_fallbacks_total{cause!="not_found"}[30m])) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: 'Pulls go round pullgate, or fail: {{ $labels.cause }}. Its status page and log name the images.'

      - alert: PullgateServingStaleTags
        expr: sum by (job, instance) (increase(pullgate_requests_total{cache="stale"}[15m])) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: '{{ $labels.instance }} serves tags that it cannot confirm. They may have moved.'

      - alert: PullgateQuotaLow
        expr: min by (job, endpoint) (pullgate_upstream_quota_remaining / pullgate_upstream_quota_limit) < 0.1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: 'Under 10% of the pull quota at {{ $labels.endpoint }} is left. Add a login or a mirror.'

      - alert: PullgateConfigurationBroken
        expr: pullgate_configuration_ok == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: '{{ $labels.instance }} runs on its old {{ $labels.configuration }} and would not restart. Run pullgate check.'

      - alert: PullgateNotCaching
        expr: increase(pullgate_uncached_blobs_total[15m]) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: '{{ $labels.instance }} passes layers on without keeping them. Check --cache-size and the disk.'

      - alert: PullgateLostPushedContent
        expr: |
          increase(pullgate_damaged_blobs_total{tier="kept"}[1h]) > 0
            or pullgate_damaged_blobs_total{tier="kept"} > 0 unless pullgate_damaged_blobs_total offset 1h
        labels: {severity: critical}
        annotations:
          summary: '{{ $labels.instance }} found damage in content that it cannot fetch again. Run pullgate verify.'

      - alert: PullgateCutOffFromPeers
        expr: pullgate_peers{state="down"} > ignoring (state) pullgate_peers{state="up"}
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: '{{ $labels.instance }} cannot reach most of its peers, and downloads for itself. Its log says why.'

      - alert: PullgateBucketDown
        expr: pullgate_bucket_up == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: '{{ $labels.instance }} cannot use its bucket, so pushes fail and tags may be old. Run pullgate doctor.'

      # Peers and replicas know the same tags, so their counts are not added. An unconfirmed tag is served at its next pull.
      - alert: PullgateTagsWaiting
        expr: max by (job, mode) (sum without (reason) (pullgate_policy_waiting_tags{reason!="unconfirmed"})) > 0
        for: 5m
        labels: {severity: info}
        annotations:
          summary: >-
            Tags that the policy {{ if eq $labels.mode "warn" }}would hold{{ else }}holds{{ end }} back: {{ $value }}.
            The status page lists them.

      - alert: PullgateTagsStuck
        expr: |
          max by (job, reason) (
            pullgate_policy_waiting_tags{mode="enforce", reason=~"keeps_moving|frozen|denied|unsigned|unchecked"}
          ) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: >-
            Tags that waiting will not release: {{ $value }}. Each
            {{ if eq $labels.reason "keeps_moving" }}moves more often than minAge. Approve a digest, or lower minAge.
            {{- else if eq $labels.reason "frozen" }}has moved though it is under frozenTags. Approve its digest if that was meant.
            {{- else if eq $labels.reason "denied" }}names a digest that is denied.
            {{- else if eq $labels.reason "unsigned" }}names a digest with no signature that signedBy accepts.
            {{- else }}names a digest that could not be checked. Run pullgate doctor.
            {{- end }} The status page lists them.

      - alert: PullgateTagRecordFull
        expr: increase(pullgate_policy_unrecorded_tags_total[1h]) > 0
        labels: {severity: warning}
        annotations:
          summary: '{{ $labels.instance }} has no room to record new tags, so it cannot hold them back when they move. Raise --policy-max-tags.'
