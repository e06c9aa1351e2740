# Run with `promtool test rules`. In each case the first of the series is in trouble, and another is not.
rule_files: [alerts.yaml]
tests:
  - name: PullgateDown
    interval: 1m
    input_series:
      - {series: 'up{job="pullgate", instance="a"}', values: 0x10}
      - {series: 'up{job="pullgate", instance="b"}', values: 1x7 0x2}
      - {series: 'up{job="other", instance="c"}', values: 0x10}
    alert_rule_test:
      - alertname: PullgateDown
        eval_time: 10m
        exp_alerts:
          - exp_labels: {job: pullgate, instance: a, severity: critical}
            exp_annotations:
              summary: 'a does not answer. Runtimes fall back to the registries, if they may.'

  - name: PullgateRequestsFailing
    interval: 1m
    input_series:
      - {series: 'pullgate_requests_total{instance="a", kind="blob", status="5xx"}', values: 0+10x20}
      - {series: 'pullgate_requests_total{instance="a", kind="blob", status="2xx"}', values: 0+90x20}
      - {series: 'pullgate_requests_total{instance="b", kind="blob", status="5xx"}', values: 0+1x20}
      - {series: 'pullgate_requests_total{instance="b", kind="blob", status="2xx"}', values: 0+99x20}
    alert_rule_test:
      - alertname: PullgateRequestsFailing
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: a, severity: critical}
            exp_annotations:
              summary: 'Over 5% of the requests to a fail. Its log names each URL tried.'

  - name: PullgateEndpointDown
    interval: 1m
    input_series:
      - {series: 'pullgate_endpoint_up{endpoint="m"}', values: 0x15}
      - {series: 'pullgate_endpoint_up{endpoint="n"}', values: 0x5 1x9}
    alert_rule_test:
      - alertname: PullgateEndpointDown
        eval_time: 15m
        exp_alerts:
          - exp_labels: {endpoint: m, severity: warning}
            exp_annotations:
              summary: 'm is down or rate limited. Run pullgate doctor.'

  - name: PullgateEndpointDenies
    interval: 1m
    input_series:
      - {series: 'pullgate_upstream_operations_total{endpoint="m", result="denied"}', values: 0+1x20}
      - {series: 'pullgate_upstream_operations_total{endpoint="m", result="ok"}', values: 7x20}
      - {series: 'pullgate_upstream_operations_total{endpoint="n", result="denied"}', values: 0+1x20}
      - {series: 'pullgate_upstream_operations_total{endpoint="n", result="ok"}', values: 0+1x20}
    alert_rule_test:
      - alertname: PullgateEndpointDenies
        eval_time: 20m
        exp_alerts:
          - exp_labels: {endpoint: m, severity: warning}
            exp_annotations:
              summary: 'm denies every request. Its login may have been rotated: run pullgate doctor.'

  - name: PullgateFallingBack
    interval: 1m
    input_series:
      - {series: 'pullgate_fallbacks_total{endpoint="m"}', values: 0+1x40}
      - {series: 'pullgate_fallbacks_total{endpoint="n"}', values: 0 1x39}
    alert_rule_test:
      - alertname: PullgateFallingBack
        eval_time: 40m
        exp_alerts:
          - exp_labels: {endpoint: m, severity: warning}
            exp_annotations:
              summary: 'Pulls get past their first endpoint to m. Run pullgate explain --live on one.'

  - name: PullgateBypassed
    interval: 1m
    input_series:
      - {series: 'pullgate_client_fallbacks_total{cause="needs_login"}', values: 0x9 2x10}
      - {series: 'pullgate_client_fallbacks_total{cause="not_found"}', values: 0+1x20}
      - {series: 'pullgate_client_fallbacks_total{cause="upstream"}', values: 3x20}
    alert_rule_test:
      - alertname: PullgateBypassed
        eval_time: 20m
        exp_alerts:
          - exp_labels: {cause: needs_login, severity: warning}
            exp_annotations:
              summary: 'Pulls go round pullgate, or fail: needs_login. Its status page and log name the images.'

  - name: PullgateServingStaleTags
    interval: 1m
    input_series:
      - {series: 'pullgate_requests_total{instance="a", cache="stale"}', values: 0+1x40}
      - {series: 'pullgate_requests_total{instance="b", cache="hit"}', values: 0+1x40}
    alert_rule_test:
      - alertname: PullgateServingStaleTags
        eval_time: 40m
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations:
              summary: 'a serves tags that it cannot confirm. They may have moved.'

  - name: PullgateQuotaLow
    interval: 1m
    input_series:
      - {series: 'pullgate_upstream_quota_remaining{endpoint="m"}', values: 9x10}
      - {series: 'pullgate_upstream_quota_limit{endpoint="m"}', values: 100x10}
      - {series: 'pullgate_upstream_quota_remaining{endpoint="n"}', values: 11x10}
      - {series: 'pullgate_upstream_quota_limit{endpoint="n"}', values: 100x10}
    alert_rule_test:
      - alertname: PullgateQuotaLow
        eval_time: 10m
        exp_alerts:
          - exp_labels: {endpoint: m, severity: warning}
            exp_annotations:
              summary: 'Under 10% of the pull quota at m is left. Add a login or a mirror.'

  - name: PullgateConfigurationBroken
    interval: 1m
    input_series:
      - {series: 'pullgate_configuration_ok{instance="a", configuration="registries"}', values: 0x10}
      - {series: 'pullgate_configuration_ok{instance="b", configuration="registries"}', values: 0x2 1x7}
    alert_rule_test:
      - alertname: PullgateConfigurationBroken
        eval_time: 10m
        exp_alerts:
          - exp_labels: {instance: a, configuration: registries, severity: warning}
            exp_annotations:
              summary: 'a runs on its old registries and would not restart. Run pullgate check.'

  - name: PullgateNotCaching
    interval: 1m
    input_series:
      - {series: 'pullgate_uncached_blobs_total{instance="a"}', values: 0+1x20}
      - {series: 'pullgate_uncached_blobs_total{instance="b"}', values: 3x20}
    alert_rule_test:
      - alertname: PullgateNotCaching
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations:
              summary: 'a passes layers on without keeping them. Check --cache-size and the disk.'

  - name: PullgateLostPushedContent
    interval: 1m
    input_series:
      - {series: 'pullgate_damaged_blobs_total{instance="a", tier="kept"}', values: _x85 1x5}
      - {series: 'pullgate_damaged_blobs_total{instance="b", tier="kept"}', values: 1x90}
      - {series: 'pullgate_damaged_blobs_total{instance="c", tier="cache"}', values: 0+1x90}
    alert_rule_test:
      - alertname: PullgateLostPushedContent
        eval_time: 90m
        exp_alerts:
          - exp_labels: {instance: a, tier: kept, severity: critical}
            exp_annotations:
              summary: 'a found damage in content that it cannot fetch again. Run pullgate verify.'

  - name: PullgateCutOffFromPeers
    interval: 1m
    input_series:
      - {series: 'pullgate_peers{instance="a", state="down"}', values: 7x15}
      - {series: 'pullgate_peers{instance="a", state="up"}', values: 0x15}
      - {series: 'pullgate_peers{instance="b", state="down"}', values: 1x15}
      - {series: 'pullgate_peers{instance="b", state="up"}', values: 6x15}
    alert_rule_test:
      - alertname: PullgateCutOffFromPeers
        eval_time: 15m
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations:
              summary: 'a cannot reach most of its peers, and downloads for itself. Its log says why.'

  - name: PullgateBucketDown
    interval: 1m
    input_series:
      - {series: 'pullgate_bucket_up{instance="a"}', values: 0x10}
      - {series: 'pullgate_bucket_up{instance="b"}', values: 1x7 0x2}
    alert_rule_test:
      - alertname: PullgateBucketDown
        eval_time: 10m
        exp_alerts:
          - exp_labels: {instance: a, severity: critical}
            exp_annotations:
              summary: 'a cannot use its bucket, so pushes fail and tags may be old. Run pullgate doctor.'

  - name: PullgateTagsWaiting
    interval: 1m
    input_series:
      - {series: 'pullgate_policy_waiting_tags{instance="a", mode="enforce", reason="min_age"}', values: 2x10 0x9}
      - {series: 'pullgate_policy_waiting_tags{instance="a", mode="enforce", reason="frozen"}', values: 1x10 0x9}
      - {series: 'pullgate_policy_waiting_tags{instance="a", mode="enforce", reason="unconfirmed"}', values: 4x20}
      - {series: 'pullgate_policy_waiting_tags{instance="b", mode="enforce", reason="min_age"}', values: 2x10 0x9}
      - {series: 'pullgate_policy_waiting_tags{instance="b", mode="warn", reason="unsigned"}', values: 5x10 0x9}
    alert_rule_test:
      - alertname: PullgateTagsWaiting
        eval_time: 10m
        exp_alerts:
          - exp_labels: {mode: enforce, severity: info}
            exp_annotations:
              summary: 'Tags that the policy holds back: 3. The status page lists them.'
          - exp_labels: {mode: warn, severity: info}
            exp_annotations:
              summary: 'Tags that the policy would hold back: 5. The status page lists them.'
      - alertname: PullgateTagsWaiting
        eval_time: 20m
        exp_alerts: []

  - name: PullgateTagsStuck
    interval: 1m
    input_series:
      - {series: 'pullgate_policy_waiting_tags{instance="a", mode="enforce", reason="keeps_moving"}', values: 2x40}
      - {series: 'pullgate_policy_waiting_tags{instance="b", mode="enforce", reason="keeps_moving"}', values: 1x40}
      - {series: 'pullgate_policy_waiting_tags{instance="a", mode="enforce", reason="frozen"}', values: 1x40}
      - {series: 'pullgate_policy_waiting_tags{instance="a", mode="enforce", reason="denied"}', values: 1x40}
      - {series: 'pullgate_policy_waiting_tags{instance="a", mode="enforce", reason="unsigned"}', values: 1x40}
      - {series: 'pullgate_policy_waiting_tags{instance="a", mode="enforce", reason="unchecked"}', values: 1x40}
      - {series: 'pullgate_policy_waiting_tags{instance="a", mode="enforce", reason="min_age"}', values: 7x40}
      - {series: 'pullgate_policy_waiting_tags{instance="a", mode="enforce", reason="unconfirmed"}', values: 7x40}
      - {series: 'pullgate_policy_waiting_tags{instance="a", mode="warn", reason="unsigned"}', values: 7x40}
    alert_rule_test:
      - alertname: PullgateTagsStuck
        eval_time: 20m
        exp_alerts: []
      - alertname: PullgateTagsStuck
        eval_time: 40m
        exp_alerts:
          - exp_labels: {reason: keeps_moving, severity: warning}
            exp_annotations:
              summary: 'Tags that waiting will not release: 2. Each moves more often than minAge. Approve a digest, or lower minAge. The status page lists them.'
          - exp_labels: {reason: frozen, severity: warning}
            exp_annotations:
              summary: 'Tags that waiting will not release: 1. Each has moved though it is under frozenTags. Approve its digest if that was meant. The status page lists them.'
          - exp_labels: {reason: denied, severity: warning}
            exp_annotations:
              summary: 'Tags that waiting will not release: 1. Each names a digest that is denied. The status page lists them.'
          - exp_labels: {reason: unsigned, severity: warning}
            exp_annotations:
              summary: 'Tags that waiting will not release: 1. Each names a digest with no signature that signedBy accepts. The status page lists them.'
          - exp_labels: {reason: unchecked, severity: warning}
            exp_annotations:
              summary: 'Tags that waiting will not release: 1. Each names a digest that could not be checked. Run pullgate doctor. The status page lists them.'

  - name: PullgateTagRecordFull
    interval: 1m
    input_series:
      - {series: 'pullgate_policy_unrecorded_tags_total{instance="a"}', values: 0x80 1x9}
      - {series: 'pullgate_policy_unrecorded_tags_total{instance="b"}', values: 0 3x89}
    alert_rule_test:
      - alertname: PullgateTagRecordFull
        eval_time: 90m
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations:
              summary: 'a has no room to record new tags, so it cannot hold them back when they move. Raise --policy-max-tags.'
