If the run had: 如果该次训练有
Consequence: 后果
Severity: 严重程度
Remedy: 补救办法
Patch: 补丁
training with it does not prevent this: 训练时开启也不能避免此问题
Serious: 严重
Moderate: 中等
Minor: 轻微
Train again: 重新训练
Export again: 重新导出
Nothing: 无需重新训练或导出
Parallel layouts: 并行布局
Models: 模型
MoE routers: MoE 路由器
DPO, KTO and reward models: DPO、KTO 和奖励模型
Optimizer offloading: 优化器卸载
Resuming: 断点续训
LoRA and exports: LoRA 与导出
Evaluation and saving: 评估与保存
Datasets: 数据集
