# promtool test rules alerts.test.yml
# For half an hour all goes wrong for the service `ill`, and `well` has only passing trouble.
rule_files: [alerts.yml]
tests:
  - interval: 1m
    input_series:
      - { series: 'postroad_ready{service="ill"}', values: 0x30 }
      - { series: 'postroad_stalled{service="ill", kind="dead_letter"}', values: 1x30 }
      - { series: 'postroad_breaker_trips_total{service="ill"}', values: 0+1x30 }
      - { series: 'postroad_data_losses_total{service="ill"}', values: 0x10 1x19 }
      - { series: 'postroad_backlog_age_seconds{service="ill"}', values: 0+60x30 }
      - { series: 'postroad_backlog_stranded{service="ill"}', values: 4x30 }
      - { series: 'postroad_dead_letters{service="ill", instance="a"}', values: 2x30 }
      - { series: 'postroad_dead_letters{service="ill", instance="b"}', values: 2x30 }
      - { series: 'postroad_handler_failures_total{service="ill"}', values: 0+50x30 }
      - { series: 'postroad_handler_duration_seconds_count{service="ill"}', values: 0+100x30 }
      - { series: 'postroad_call_timeouts_total{service="ill"}', values: 0+10x30 }
      - { series: 'postroad_calls_total{service="ill"}', values: 0+100x30 }
      - { series: 'postroad_requests_expired_total{service="ill"}', values: 0+1x30 }
      - { series: 'postroad_takeovers_total{service="ill"}', values: 0+1x30 }
      - { series: 'postroad_unsubscribed_trimmed_total{service="ill"}', values: 0+1x30 }
      - { series: 'postroad_outbox_lag_seconds{service="ill"}', values: 0+60x30 }
      - { series: 'postroad_outbox_parked{service="ill"}', values: 1x30 }

      - { series: 'postroad_ready{service="well"}', values: 1x29 0 }
      - { series: 'postroad_stalled{service="well", kind="dead_letter"}', values: 0x27 1x2 }
      - { series: 'postroad_breaker_trips_total{service="well"}', values: 0x24 1x5 }
      - { series: 'postroad_backlog_age_seconds{service="well"}', values: 300x30 }
      - { series: 'postroad_dead_letters{service="well"}', values: 0x30 }
      - { series: 'postroad_handler_failures_total{service="well"}', values: 0+1x30 }
      - { series: 'postroad_handler_duration_seconds_count{service="well"}', values: 0+100x30 }
      - { series: 'postroad_call_timeouts_total{service="well"}', values: 0x30 }
      - { series: 'postroad_calls_total{service="well"}', values: 0x30 }
      - { series: 'postroad_takeovers_total{service="well"}', values: 0x24 200x5 }
    promql_expr_test:
      - expr: count by (service) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples: [{ labels: '{service="ill"}', value: 14 }]
    alert_rule_test:
      - alertname: PostroadDeadLetters
        eval_time: 30m
        exp_alerts:
          - exp_labels: { service: ill, severity: warning }
            exp_annotations: { summary: ill has 2 dead letters }

  # Counts that were raised before the first scrape, at a first start or at a restart in place.
  - interval: 1m
    input_series:
      - { series: 'postroad_data_losses_total{service="new"}', values: _x170 1x10 }
      - { series: 'postroad_unsubscribed_trimmed_total{service="new"}', values: _x170 5x10 }
      - { series: 'postroad_data_losses_total{service="restarted", transport="default"}', values: 1x180 }
      - { series: 'postroad_uptime_seconds{service="restarted"}', values: 0+60x170 0+60x9 }
      - { series: 'postroad_data_losses_total{service="long-ago", transport="default"}', values: 1x180 }
      - { series: 'postroad_uptime_seconds{service="long-ago"}', values: 0+60x180 }
    promql_expr_test:
      - expr: count by (service) (ALERTS{alertstate="firing"})
        eval_time: 180m
        exp_samples:
          - { labels: '{service="new"}', value: 2 }
          - { labels: '{service="restarted"}', value: 1 }
