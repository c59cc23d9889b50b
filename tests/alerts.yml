# For `promtool test rules`.
rule_files: [../deploy/alerts.yml]
tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="skillq"}', values: 1x15 0x5}
      - {series: 'skillq_queue_depth{domain="fine"}', values: 5x15}
      - {series: 'skillq_workers{domain="fine"}', values: 1x15}
      - {series: 'skillq_jobs_total{domain="fine",status="success"}', values: 0+100x15}
      - {series: 'skillq_jobs_total{domain="fine",status="error"}', values: 0+2x15}
      - {series: 'skillq_queue_depth{domain="ill"}', values: 5x15}
      - {series: 'skillq_workers{domain="ill"}', values: 0x15}
      - {series: 'skillq_queue_oldest_age_seconds{domain="ill"}', values: 0+60x15}
      - {series: 'skillq_jobs_total{domain="ill",status="success"}', values: 0+10x15}
      - {series: 'skillq_jobs_total{domain="ill",status="error"}', values: 0+5x15}
      - {series: 'skillq_sandbox_starts_total{domain="ill",start="failed"}', values: 0+1x15}
      - {series: 'skillq_jobs_stalled{reason="no_function"}', values: 3x15}
      - {series: 'skillq_jobs_stalled{reason="no_sandbox"}', values: 0x15}
      - {series: 'skillq_jobs_stalled{reason="schedule_failed"}', values: 1x15}
      - {series: 'skillq_jobs_stalled{reason="approval"}', values: 1x15}
      - {series: skillq_workers_without_sandbox, values: 1x15}
      - {series: skillq_workers_stalled, values: 1x15}
      - {series: skillq_redis_memory_bytes, values: 75x15}
      - {series: skillq_redis_memory_max_bytes, values: 100x15}
    promql_expr_test:
      - eval_time: 15m
        expr: count by (alertname, domain) (ALERTS{alertstate="firing"})
        exp_samples:
          - {labels: '{alertname="SkillqDomainUnserved",domain="ill"}', value: 1}
          - {labels: '{alertname="SkillqJobsWaitLong",domain="ill"}', value: 1}
          - {labels: '{alertname="SkillqJobsFail",domain="ill"}', value: 1}
          - {labels: '{alertname="SkillqSandboxUnavailable",domain="ill"}', value: 1}
          - {labels: '{alertname="SkillqJobsStalled"}', value: 1}
          - {labels: '{alertname="SkillqScheduleFailed"}', value: 1}
          - {labels: '{alertname="SkillqApprovalsOverdue"}', value: 1}
          - {labels: '{alertname="SkillqWorkerWithoutSandbox"}', value: 1}
          - {labels: '{alertname="SkillqWorkerStalled"}', value: 1}
          - {labels: '{alertname="SkillqRedisFilling"}', value: 1}
      - eval_time: 20m
        expr: count(ALERTS{alertname="SkillqDown",alertstate="firing"})
        exp_samples: [{labels: "{}", value: 1}]
