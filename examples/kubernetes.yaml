# Two nodes of 8 GPUs. When a pod is evicted or a rank fails, every pod ends and is replaced. The job then resumes
# from the newest complete checkpoint. Change the image, the volume claim and the flags.
apiVersion: v1
kind: Service
metadata:
  name: sft
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    job-name: sft
---
apiVersion: batch/v1
kind: Job
metadata:
  name: sft
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  backoffLimit: 20 # this counts failed pods, so each failure of the job counts twice
  podFailurePolicy:
    rules:
      - action: Ignore # do not count an eviction or a pre-emption as a failure
        onPodConditions:
          - {type: DisruptionTarget, status: 'True'}
      - action: Ignore # 143: the pod saved and stopped because another pod was evicted
        onExitCodes: {containerName: train, operator: In, values: [143]}
      - action: FailJob # 2: the command line has a mistake, so a retry would fail too
        onExitCodes: {containerName: train, operator: In, values: [2]}
  podReplacementPolicy: Failed # start a new pod only after the old pod has finished saving
  template:
    spec:
      subdomain: sft
      restartPolicy: Never
      terminationGracePeriodSeconds: 660 # must be more than SWIFT_GUARD_GRACE
      containers:
        - name: train
          image: registry.example.com/your-image-with-swift-guard
          # Do not run the command through a shell, which would not pass SIGTERM on.
          command: [megatron, sft]
          args:
            - --model=/shared/models/Qwen3-8B
            - --dataset=/shared/data/train.jsonl
            - --output_dir=/shared/runs/sft
            - --tensor_model_parallel_size=2
            - --global_batch_size=64
            - --num_train_epochs=1
            - --save_steps=200
            - --save_total_limit=3
          env:
            - {name: SWIFT_GUARD_RESUME, value: auto}
            - {name: SWIFT_GUARD_GRACE, value: '600'}
            - {name: NNODES, value: '2'}
            - {name: NPROC_PER_NODE, value: '8'}
            - {name: MASTER_ADDR, value: sft-0.sft}
            - {name: MASTER_PORT, value: '29500'}
            - name: NODE_RANK
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
          resources:
            limits:
              nvidia.com/gpu: 8
          volumeMounts:
            - {name: shared, mountPath: /shared}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: shared
          persistentVolumeClaim:
            claimName: shared
        - name: shm
          emptyDir:
            medium: Memory
