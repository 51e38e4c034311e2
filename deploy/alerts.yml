# Prometheus alert rules for services built on Postroad. docs/operations.md says what to do about each.
# Every replica reports the whole service's backlog and outbox, so those take the maximum and not the sum.
groups:
  - name: postroad
    rules:
      - alert: PostroadNotReady
        expr: postroad_ready == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "A replica of {{ $labels.service }} is not ready"

      - alert: PostroadStalled
        expr: max by (service, transport, kind) (postroad_stalled) > 0
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "Work of {{ $labels.service }} cannot go on: {{ $labels.kind }}"

      - alert: PostroadBreakerTripping
        expr: sum by (service, transport) (increase(postroad_breaker_trips_total[15m])) >= 3
        labels: { severity: warning }
        annotations:
          summary: "Writes of {{ $labels.service }} to {{ $labels.transport }} keep failing"

      - alert: PostroadDataLost
        # A loss during a start is in the series' first value, which `increase` does not see.
        expr: |
          sum by (service, transport) (
            increase(postroad_data_losses_total[1h]) > 0
              or (postroad_data_losses_total > 0 unless last_over_time(postroad_data_losses_total[1h] offset 1h))
              or (postroad_data_losses_total > 0 and ignoring (transport) postroad_uptime_seconds < 3600)
          )
        labels: { severity: critical }
        annotations:
          summary: "The broker has lost events of {{ $labels.service }}"

      - alert: PostroadBacklogOld
        # A failing event retries for about five minutes, which is not yet a backlog.
        expr: max by (service, transport) (postroad_backlog_age_seconds) > 600
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "An event has waited over ten minutes for {{ $labels.service }}"

      - alert: PostroadBacklogStranded
        expr: max by (service, transport) (postroad_backlog_stranded) > 0
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "Events of {{ $labels.service }} wait where no running replica reads"

      - alert: PostroadDeadLetters
        expr: max by (service, transport) (postroad_dead_letters) > 0
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.service }} has {{ $value }} dead letters"

      - alert: PostroadHandlerFailing
        expr: |
          sum by (service, handler) (rate(postroad_handler_failures_total[5m]))
            / sum by (service, handler) (rate(postroad_handler_duration_seconds_count[5m])) > 0.25
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "Over a quarter of the runs of {{ $labels.handler }} in {{ $labels.service }} fail"

      - alert: PostroadCallsTimingOut
        expr: |
          sum by (service, transport) (rate(postroad_call_timeouts_total[5m]))
            / sum by (service, transport) (rate(postroad_calls_total[5m])) > 0.05
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "Over 5% of the calls that {{ $labels.service }} makes time out"

      - alert: PostroadRequestsExpiring
        expr: sum by (service, transport) (rate(postroad_requests_expired_total[5m])) > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "Callers give up before {{ $labels.service }} starts their requests"

      - alert: PostroadTakeovers
        expr: sum by (service, transport) (rate(postroad_takeovers_total[10m])) > 0
        for: 20m
        labels: { severity: warning }
        annotations:
          summary: "Replicas of {{ $labels.service }} keep dying with work in hand"

      - alert: PostroadUnsubscribedTrimmed
        expr: |
          sum by (service, transport) (
            increase(postroad_unsubscribed_trimmed_total[1h]) > 0
              or (postroad_unsubscribed_trimmed_total > 0 unless last_over_time(postroad_unsubscribed_trimmed_total[1h] offset 1h))
          )
        labels: { severity: warning }
        annotations:
          summary: "Events of {{ $labels.service }} that nobody reads were trimmed"

      - alert: PostroadOutboxLag
        expr: max by (service) (postroad_outbox_lag_seconds) > 60
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "The outbox of {{ $labels.service }} is over a minute behind"

      - alert: PostroadOutboxParked
        expr: max by (service) (postroad_outbox_parked) > 0
        labels: { severity: warning }
        annotations:
          summary: "The outbox of {{ $labels.service }} has set events aside"
