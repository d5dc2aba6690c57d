# What commit 25d2135 read from each file in configs/, without the keys that had their default value.

every_key.yaml:
  default: everything
  args:
    models:
      custom: {family: handler, source: /models/custom, gpus: 0.0}
      everything:
        family: vision
        source: org/everything
        revision: '2024'
        tokenizer: org/tokenizer
        trust_remote_code: true
        dtype: bfloat16
        quantize: int8
        processor:
          size: {longest_edge: 512}
          video: {fps: 1}
        task: summarization
        tool_format: xml
        gpus: 0.5
        cpus: 3.0
        threads: 2
        accelerator_type: L40S
        autoscaling:
          min_replicas: 2
          initial_replicas: 3
          max_replicas: 4
          target_ongoing_requests: 5.0
          upscale_delay_s: 6.0
          downscale_delay_s: 70.0
          downscale_to_zero_delay_s: 80.0
          upscaling_factor: 1.5
          downscaling_factor: 0.5
          look_back_period_s: 9.0
          metrics_interval_s: 1.0
          aggregation_function: max
          policy: {policy_function: 'ray.serve.autoscaling_policy:default_autoscaling_policy'}
        max_batch: 8
        max_queue: 9
        max_context: 2048
        step_tokens: 512
        page_size: 32
        cache_mb: 1000.0
        media_cache_mb: 64.0
        compile: false
        defaults:
          max_new_tokens: 100
          min_new_tokens: 2
          stop: [END]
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
          logit_bias: {'5': -1.5}
          max_length: 200
          min_length: 3
          epsilon_cutoff: 0.001
          eta_cutoff: 0.002
          no_repeat_ngram_size: 4
          encoder_no_repeat_ngram_size: 5
          encoder_repetition_penalty: 1.2
          bad_words_ids:
          - [6, 7]
          suppress_tokens: [8]
          begin_suppress_tokens: [9]
          eos_token_id: [1, 2]
          forced_bos_token_id: 3
          forced_eos_token_id: 2
          num_beams: 2
          length_penalty: 0.8
          early_stopping: never
        compat: {reply: choices, strip: true, wrap_in_chat: false, truncate: 99, truncation_side: right,
          cached_replies: 7}
    device: cuda
    default_model: everything
    ingress:
      autoscaling:
        min_replicas: 2
        initial_replicas: 3
        max_replicas: 4
        target_ongoing_requests: 5.0
        upscale_delay_s: 6.0
        downscale_delay_s: 70.0
        downscale_to_zero_delay_s: 80.0
        upscaling_factor: 1.5
        downscaling_factor: 0.5
        look_back_period_s: 9.0
        metrics_interval_s: 1.0
        aggregation_function: max
        policy: {policy_function: 'ray.serve.autoscaling_policy:default_autoscaling_policy'}
      cors_origins: ['https://example.org']
    images:
      autoscaling:
        min_replicas: 2
        initial_replicas: 3
        max_replicas: 4
        target_ongoing_requests: 5.0
        upscale_delay_s: 6.0
        downscale_delay_s: 70.0
        downscale_to_zero_delay_s: 80.0
        upscaling_factor: 1.5
        downscaling_factor: 0.5
        look_back_period_s: 9.0
        metrics_interval_s: 1.0
        aggregation_function: max
        policy: {policy_function: 'ray.serve.autoscaling_policy:default_autoscaling_policy'}
      cpus: 2.0
      fetch_urls: false
      allowed_hosts: [media.example.org, 'example.org:8080']
      cache_mb: 100.0
    limits: {body_bytes: 1000000, json_depth: 10, json_items: 1000, messages: 11, prompts: 12, n: 13,
      beams: 14, listed_tokens: 15, stops: 16, stop_characters: 17, logprobs: 18, schema_bytes: 2000,
      new_tokens: 300, tokenize_characters: 4000, images: 19, pixels: 5000000, video_seconds: 21.5, video_frames: 22,
      media_bytes: 6000000, download_bytes: 7000000, download_seconds: 23.0, wait_seconds: 24.0, request_seconds: 25.0}

gpu.yaml:
  default: qwen
  args:
    models:
      qwen:
        family: vision
        source: Qwen/Qwen3.5-9B
        gpus: 1.0
        autoscaling: {min_replicas: 1, max_replicas: 4}
        max_batch: 64
        max_context: 32768
      granite:
        family: causal
        source: ibm-granite/granite-4.0-micro
        gpus: 0.5
        autoscaling: {min_replicas: 1, max_replicas: 4}
        max_context: 16384
      t5:
        family: seq2seq
        source: google/flan-t5-xl
        gpus: 0.5
        autoscaling: {min_replicas: 1, max_replicas: 2}
      coder:
        family: causal
        source: deepseek-ai/DeepSeek-Coder-V2-Lite-Instruct
        gpus: 1.0
        autoscaling: {min_replicas: 0, max_replicas: 2, downscale_to_zero_delay_s: 1800.0}
        max_context: 16384
      large:
        family: causal
        source: Qwen/Qwen3-32B
        gpus: 4.0
        accelerator_type: L40S
        autoscaling: {min_replicas: 0, max_replicas: 1, downscale_to_zero_delay_s: 1800.0}
    device: cuda
    default_model: qwen
    images:
      autoscaling: {min_replicas: 1, max_replicas: 16}
      cpus: 1.0
    limits: {wait_seconds: 1200.0}

handlers.yaml:
  default: dsp
  args:
    models:
      dsp:
        family: seq2seq
        source: google/flan-t5-base
        defaults: {max_new_tokens: 150, do_sample: false}
        compat: {reply: choices}
      coder:
        family: causal
        source: your-org/deepseek-coder
        defaults: {max_new_tokens: 256, do_sample: true, temperature: 1.0, top_k: 50, top_p: 0.95}
      sinhala:
        family: causal
        source: your-org/sinhala-llama
        tokenizer: your-org/sinhala-tokenizer
        defaults: {max_new_tokens: 400, do_sample: true, temperature: 0.7, top_k: 50, top_p: 0.9, repetition_penalty: 1.1}
        compat: {reply: object, strip: true, truncate: 1024, truncation_side: right}
      qwen:
        family: vision
        source: your-org/qwen3.5-tools
        defaults: {max_new_tokens: 1024, do_sample: false, temperature: 0.7, top_k: 50, top_p: 0.9}
    device: cuda
    ingress:
      cors_origins: ['*']

rayservice.yaml:
  default: qwen
  args:
    models:
      qwen:
        family: vision
        source: Qwen/Qwen3.5-9B
        gpus: 1.0
        autoscaling: {min_replicas: 1, max_replicas: 4}
        max_batch: 64
        max_context: 32768
      granite:
        family: causal
        source: ibm-granite/granite-4.0-micro
        gpus: 0.5
        autoscaling: {min_replicas: 1, max_replicas: 4}
        max_context: 16384
      t5:
        family: seq2seq
        source: google/flan-t5-xl
        gpus: 0.5
        autoscaling: {min_replicas: 0, max_replicas: 2, downscale_to_zero_delay_s: 1800.0}
    device: cuda
    default_model: qwen
    images:
      autoscaling: {min_replicas: 1, max_replicas: 16}
      cpus: 1.0
    limits: {wait_seconds: 1200.0}

serve_config.yaml:
  default: chat
  args:
    models:
      t5: {family: seq2seq, source: google/flan-t5-base}
      chat: {family: causal, source: ibm-granite/granite-4.0-350m}
      vision:
        family: vision
        source: HuggingFaceTB/SmolVLM2-256M-Video-Instruct
        processor:
          size: {longest_edge: 512}
    default_model: chat
