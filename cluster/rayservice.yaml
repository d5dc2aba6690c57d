# modelyard on Kubernetes, under the KubeRay operator: kubectl apply -f cluster/rayservice.yaml
# Set the image and the storage class, and create the secret `modelyard`, as docs/clusters.md describes.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: modelyard-models
spec:
  accessModes: [ReadWriteMany]  # every pod shares one cache, so a model is downloaded once
  storageClassName: YOUR-SHARED-STORAGE-CLASS
  resources:
    requests: {storage: 300Gi}
---
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: modelyard
spec:
  # For cards of 48 GB. GPU pods start at zero, so `device`, `gpus` and `max_replicas` are all stated.
  serveConfigV2: |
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
            large:  # four cards that compute together
              family: causal
              source: Qwen/Qwen3-32B
              tensor_parallel: 4
              autoscaling: {min_replicas: 0, max_replicas: 1, downscale_to_zero_delay_s: 1800}
        deployments:  # its ranks wait for a pod with four cards, where four pods with one would otherwise do
          - {name: large, placement_group_strategy: STRICT_PACK}

  rayClusterConfig:
    rayVersion: 2.61.0
    authOptions: {mode: token, secretName: modelyard}  # its key `auth_token`
    enableInTreeAutoscaling: true
    autoscalerOptions:
      version: v2
      idleTimeoutSeconds: 300

    headGroupSpec:
      rayStartParams:
        num-cpus: "0"  # the proxy and the ingress alone
        disable-usage-stats: "true"
      template:
        spec:
          securityContext: &user {runAsUser: 1000, runAsNonRoot: true, fsGroup: 1000, fsGroupChangePolicy: OnRootMismatch}
          volumes: &volumes
            - name: models
              persistentVolumeClaim: {claimName: modelyard-models}
          containers:
            - name: ray-head
              image: &image YOUR-REGISTRY/modelyard:0.1.0  # built from cluster/Dockerfile
              env: &env
                - {name: RAY_USAGE_STATS_ENABLED, value: "0"}
                - {name: HF_HOME, value: /models}
                - name: MODELYARD_API_KEY
                  valueFrom:
                    secretKeyRef: {name: modelyard, key: api_key}
                - name: HF_TOKEN
                  valueFrom:
                    secretKeyRef: {name: modelyard, key: hf_token, optional: true}
              volumeMounts: &mounts
                - {name: models, mountPath: /models}
              ports:
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
                - {name: serve, containerPort: 8000}
                - {name: metrics, containerPort: 8080}
              resources:
                requests: {cpu: "4", memory: 8Gi}
                limits: {cpu: "4", memory: 8Gi}

    workerGroupSpecs:
      - groupName: cpu
        replicas: 1
        minReplicas: 1
        maxReplicas: 4
        rayStartParams: {}
        template:
          spec:
            securityContext: *user
            volumes: *volumes
            containers:
              - name: ray-worker
                image: *image
                env: *env
                volumeMounts: *mounts
                resources:
                  requests: {cpu: "4", memory: 16Gi}
                  limits: {cpu: "4", memory: 16Gi}

      - groupName: gpu
        replicas: 0
        minReplicas: 0
        maxReplicas: 7
        rayStartParams: {}
        template:
          spec:
            securityContext: *user
            volumes: *volumes
            tolerations: &gpu-nodes
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: ray-worker
                image: *image
                env: *env
                volumeMounts: *mounts
                resources:
                  requests: {cpu: "6", memory: 48Gi, nvidia.com/gpu: "1"}
                  limits: {cpu: "6", memory: 48Gi, nvidia.com/gpu: "1"}

      - groupName: four-gpus
        replicas: 0
        minReplicas: 0
        maxReplicas: 1
        rayStartParams:
          object-store-memory: "8000000000"  # it lies in /dev/shm too, and this leaves the rest to NCCL
        template:
          spec:
            securityContext: *user
            volumes:
              - name: models
                persistentVolumeClaim: {claimName: modelyard-models}
              - name: shared-memory  # NCCL carries the ranks' sums through it, and a container's own has 64 MB
                emptyDir: {medium: Memory, sizeLimit: 16Gi}
            tolerations: *gpu-nodes
            containers:
              - name: ray-worker
                image: *image
                env: *env
                volumeMounts:
                  - {name: models, mountPath: /models}
                  - {name: shared-memory, mountPath: /dev/shm}
                resources:
                  requests: {cpu: "24", memory: 192Gi, nvidia.com/gpu: "4"}
                  limits: {cpu: "24", memory: 192Gi, nvidia.com/gpu: "4"}
