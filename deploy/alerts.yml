# Prometheus alert rules for the metrics of `skillq serve`, scraped as the job "skillq".
# Every server reports the whole cluster, so each rule takes the max over them.
groups:
  - name: skillq
    rules:
      - alert: SkillqDown
        expr: (max(up{job="skillq"}) or vector(0)) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No skillq server answers, or none can reach Redis.

      - alert: SkillqDomainUnserved
        expr: max by (domain) (skillq_queue_depth) > 0 and max by (domain) (skillq_workers) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The domain {{ $labels.domain }} has jobs and no worker.

      - alert: SkillqJobsStalled
        expr: max by (reason) (skillq_jobs_stalled{reason=~"no_function|no_sandbox|redis_full|worker_error|overdue"}) > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Jobs cannot proceed ({{ $labels.reason }}). `skillq doctor` names them, and gives the fix.

      - alert: SkillqScheduleFailed
        expr: max(skillq_jobs_stalled{reason="schedule_failed"}) > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: A schedule's latest firing created no job. `skillq jobs schedules` shows the error.

      - alert: SkillqApprovalsOverdue
        expr: max(skillq_jobs_stalled{reason="approval"}) > 0
        labels: {severity: warning}
        annotations:
          summary: Jobs have waited for approval for over a day.

      - alert: SkillqJobsWaitLong
        expr: max by (domain) (skillq_queue_oldest_age_seconds) > 300
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Jobs of {{ $labels.domain }} have been queued for over five minutes.

      - alert: SkillqJobsFail
        expr: >
          max by (domain) (rate(skillq_jobs_total{status="error"}[10m]))
          / max by (domain) (sum without (status) (rate(skillq_jobs_total{status!="cancelled"}[10m]))) > 0.1
          and max by (domain) (increase(skillq_jobs_total{status="error"}[10m])) >= 10
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Over a tenth of the jobs of {{ $labels.domain }} fail.

      - alert: SkillqWorkerStalled
        expr: max(skillq_workers_stalled) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A worker is alive and not consuming. `skillq health --worker NAME` says why.

      - alert: SkillqSandboxUnavailable
        expr: max by (domain) (increase(skillq_sandbox_starts_total{start="failed"}[5m])) > 0
        labels: {severity: critical}
        annotations:
          summary: A worker of {{ $labels.domain }} cannot isolate skills. `skillq doctor` there gives the fix.

      - alert: SkillqWorkerWithoutSandbox
        expr: max(skillq_workers_without_sandbox) > 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: A worker cannot create sandboxes, and takes no sandboxed jobs. `skillq doctor` names it.

      - alert: SkillqRedisFilling
        expr: max(skillq_redis_memory_bytes / (skillq_redis_memory_max_bytes > 0)) > 0.7
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Redis is over 70% full. At 80%, submissions are refused.
