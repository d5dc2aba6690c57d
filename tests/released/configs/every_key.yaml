# Sets every released key to something other than its default.
applications:
  - name: modelyard
    import_path: deployments.app:build
    args:
      device: cuda
      default_model: everything
      ingress:
        cors_origins: https://example.org
        autoscaling: &autoscaling
          min_replicas: 2
          initial_replicas: 3
          max_replicas: 4
          target_ongoing_requests: 5
          upscale_delay_s: 6
          downscale_delay_s: 70
          downscale_to_zero_delay_s: 80
          upscaling_factor: 1.5
          downscaling_factor: 0.5
          look_back_period_s: 9
          metrics_interval_s: 1
          aggregation_function: max
          policy: {policy_function: "ray.serve.autoscaling_policy:default_autoscaling_policy"}
      images:
        autoscaling: *autoscaling
        cpus: 2
        fetch_urls: false
        allowed_hosts: [media.example.org, "example.org:8080"]
        cache_mb: 100
      limits:
        body_bytes: 1000000
        json_depth: 10
        json_items: 1000
        messages: 11
        prompts: 12
        n: 13
        beams: 14
        listed_tokens: 15
        stops: 16
        stop_characters: 17
        logprobs: 18
        schema_bytes: 2000
        new_tokens: 300
        tokenize_characters: 4000
        images: 19
        pixels: 5000000
        video_seconds: 21.5
        video_frames: 22
        media_bytes: 6000000
        download_bytes: 7000000
        download_seconds: 23
        wait_seconds: 24
        request_seconds: 25
      models:
        # A folder, so that building the application does not look for its requirements.txt on the Hub.
        custom: {family: handler, source: /models/custom, gpus: 0}
        everything:
          family: vision
          source: org/everything
          revision: 2024  # a number, which is read as text
          tokenizer: org/tokenizer
          trust_remote_code: true
          dtype: bfloat16
          quantize: int8
          processor: {size: {longest_edge: "512"}, video: {fps: 1}}  # a quoted number, which is read as a number
          task: summarization
          tool_format: xml
          gpus: 0.5
          cpus: 3
          threads: 2
          accelerator_type: L40S
          autoscaling: *autoscaling
          max_batch: 8
          max_queue: 9
          max_context: 2048
          step_tokens: 512
          page_size: 32
          cache_mb: 1000
          media_cache_mb: 64
          compile: false
          compat:
            {reply: choices, strip: true, wrap_in_chat: false, truncate: 99, truncation_side: right, cached_replies: 7}
          defaults:
            max_new_tokens: 100
            min_new_tokens: 2
            stop: END
            ignore_eos: true
            do_sample: true
            seed: 7
            temperature: 0.7
            top_k: 40
            top_p: 0.9
            min_p: 0.05
            typical_p: 0.95
            repetition_penalty: 1.1
            frequency_penalty: 0.2
            presence_penalty: 0.3
            logit_bias: {5: -1.5}
            max_length: 200
            min_length: 3
            epsilon_cutoff: 0.001
            eta_cutoff: 0.002
            no_repeat_ngram_size: 4
            encoder_no_repeat_ngram_size: 5
            encoder_repetition_penalty: 1.2
            bad_words_ids: [[6, 7]]
            suppress_tokens: [8]
            begin_suppress_tokens: [9]
            eos_token_id: [1, 2]
            forced_bos_token_id: 3
            forced_eos_token_id: 2
            num_beams: 2
            length_penalty: 0.8
            early_stopping: never
