# Needs the slurm extra. Model jobs request the resources in the config's model_job; each retry requests more.
executor: slurm
jobs: 50
cores: 1024 # only an upper limit on a job's threads; without it, a dry run shows 1
retries: 2
latency-wait: 60
default-resources:
  mem_mb: 4000 * attempt
  runtime: 30 * attempt
