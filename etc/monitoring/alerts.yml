# Prometheus alert rules. They use no series that names a job, so they hold under PrivateData.
groups:
  - name: slurm-colo
    rules:
      - alert: ColoDispatcherDown
        expr: absent(colo_pool_gpus)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The dispatcher does not answer
          description: No --colo job is being placed. Run `systemctl status colo-dispatcher`.

      - alert: ColoDispatcherFault
        expr: colo_dispatcher_fault == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The dispatcher has a fault: {{ $labels.subject }}"
          description: "`colo-status` shows the fault, and `colo doctor` its fix."

      - alert: ColoWatcherSilent
        expr: colo_node_reporting == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The watcher on {{ $labels.node }} does not report"
          description: The node gets no new --colo jobs. Run `systemctl status colo-watcher` there.

      - alert: ColoNodeProblem
        expr: colo_node_problems > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A node has a problem, such as a hung driver or a missing GPU
          description: "`colo-status` names the node and the problem."

      - alert: ColoGpuProblem
        expr: colo_gpu_problem == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "NVML or MPS fails on {{ $labels.node }} GPU {{ $labels.gpu }}"
          description: "`colo-status -w {{ $labels.node }}` shows the fault."

      - alert: ColoSloMissed
        expr: sum by (node, gpu) (colo_gpu_slos{state=~"missed|unattainable"}) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "An SLO is missed on {{ $labels.node }} GPU {{ $labels.gpu }}"
          description: "`colo-status -w {{ $labels.node }}` shows the job and its latency."

      - alert: ColoSloUnmeasured
        expr: colo_gpu_slos{state="stale"} > 0
        for: 15m
        labels: {severity: info}
        annotations:
          summary: "An SLO on {{ $labels.node }} GPU {{ $labels.gpu }} is no longer measured"
          description: "`colo-status -w {{ $labels.node }}` shows the job and what it lacks."

      - alert: ColoTrainingStarved
        expr: colo_gpu_paused_ratio > 0.9
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "Training on {{ $labels.node }} GPU {{ $labels.gpu }} hardly runs"
          description: >-
            It is paused {{ $value | humanizePercentage }} of the time for a neighbour's SLO.
            Requeue it, or ask for a looser SLO.

      - alert: ColoJobsFailed
        expr: increase(colo_runs_failed_total[1h]) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Jobs have failed because they shared
          description: "`colo report --since DATE --all-users --harmed` lists them."

      - alert: ColoJobsRestarted
        expr: sum(increase(colo_restarts_total{cause!="lease"}[1h])) > 0
        for: 5m
        labels: {severity: info}
        annotations:
          summary: Sharing has had jobs requeued
          description: "`colo report --since DATE --all-users --harmed` lists them."

      - alert: ColoJobsSlowed
        expr: increase(colo_runs_slowed_total[1h]) > 0
        for: 5m
        labels: {severity: info}
        annotations:
          summary: Jobs were slowed by more than they accepted
          description: "`colo report --since DATE --all-users --harmed` lists them."
