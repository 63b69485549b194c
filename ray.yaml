# The default cluster settings; docs/clusters.md describes every setting.

address: local      # this machine; or auto, HOST:PORT or http://HOST:8265 for a running cluster
redis: auto         # a private redis-server if one is installed, else a Ray actor; or redis://HOST:6379/0

actors: 2           # change it during a run with `duelcap scale RUN --actors N`
learners: 1

actor_cpus: 0.25    # CPUs that Ray reserves for each worker
learner_cpus: 0.5
actor_gpus: auto    # a fraction of one GPU, from 0 to 1; auto divides the GPUs that Ray detects
learner_gpus: auto
