proxy_location: HeadOnly  # a connection through a worker's proxy would be lost with that worker
http_options:
  host: 0.0.0.0
  port: 8000
applications:
  - name: modelyard
    import_path: deployments.app:build
    args:
      device: cuda
      default_model: qwen
      limits:
        wait_seconds: 1200  # for a new machine, its image and a download
      images:
        cpus: 1
        autoscaling: {min_replicas: 1, max_replicas: 16}
      models:
        qwen:
          family: vision
          source: Qwen/Qwen3.5-9B
          gpus: 1
          max_batch: 64
          max_context: 32768
          autoscaling: {min_replicas: 1, max_replicas: 4}
        granite:
          family: causal
          source: ibm-granite/granite-4.0-micro
          gpus: 0.5
          max_context: 16384
          autoscaling: {min_replicas: 1, max_replicas: 4}
        t5:
          family: seq2seq
          source: google/flan-t5-xl
          gpus: 0.5
          autoscaling: {min_replicas: 0, max_replicas: 2, downscale_to_zero_delay_s: 1800}
