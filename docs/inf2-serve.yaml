# One replica on each inf2.24xlarge machine of a Ray cluster. See ray.md.
proxy_location: EveryNode
http_options:
  host: 0.0.0.0
  port: 8000
applications:
  - name: specd
    import_path: specd.replicas:build
    route_prefix: /
    args:
      # From `specd compile --output`, on a disk that every machine has. A new replica then compiles nothing.
      target: /mnt/models/llama-8b
      draft: /mnt/models/llama-8b
      api_key_file: /etc/specd/api_keys
    deployments:
      - name: specd
        ray_actor_options:
          num_cpus: 32
          resources:
            neuron_cores: 12
        autoscaling_config:
          min_replicas: 2
          max_replicas: 8
          target_ongoing_requests: 4
