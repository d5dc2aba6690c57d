# Full-size models on cards of 48 GB, such as the L40S machines of launcher.yaml. docs/deploying.md shows the sizing.
# GPU nodes may start at zero, so nothing is left to be worked out from the nodes that happen to be there.
proxy_location: HeadOnly  # a connection through a worker's proxy would be lost with that worker
http_options:
  host: 0.0.0.0  # set MODELYARD_API_KEY on every node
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
        # A card each, and always awake.
        qwen:
          family: vision
          source: Qwen/Qwen3.5-9B
          gpus: 1
          max_batch: 64
          max_context: 32768
          autoscaling: {min_replicas: 1, max_replicas: 4}

        # Two models to a card.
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
          autoscaling: {min_replicas: 1, max_replicas: 2}

        # Asleep until asked for.
        coder:
          family: causal
          source: deepseek-ai/DeepSeek-Coder-V2-Lite-Instruct
          gpus: 1
          max_context: 16384
          autoscaling: {min_replicas: 0, max_replicas: 2, downscale_to_zero_delay_s: 1800}

        # Four cards that compute together.
        large:
          family: causal
          source: Qwen/Qwen3-32B
          tensor_parallel: 4
          accelerator_type: L40S
          autoscaling: {min_replicas: 0, max_replicas: 1, downscale_to_zero_delay_s: 1800}

    # Its ranks wait for a machine with four cards. Without this, four machines with one card each would do.
    deployments:
      - {name: large, placement_group_strategy: STRICT_PACK}
