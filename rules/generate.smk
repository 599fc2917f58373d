use rule base_model_job as generate with:
    """Generate one shard's token maps. A sensitive shard has none: its score job generates it in memory."""
    input:
        upstream=get_shard_inputs,
        vanilla_tokens=lambda w: get_baseline_token_maps(w) if shards[w.shard].method.starts_from_vanilla else [],
    output:
        plan.get_tokens_path("{shard}"),
    log:
        LOGS / "generate/{shard}.log",
    wildcard_constraints:
        shard=r"[^/]+/[^/]+/(?:benign-)?\d+",
    params:
        stage="saco.study.stages.generate:generate_shard",
        seed=lambda w: shards[w.shard].seed,
        backbone=study.backbone,
        shard=lambda w: shards[w.shard],
