use rule base_job as summarise with:
    """Compute one task's metrics and their confidence intervals. Thresholds apply here."""
    input:
        upstream=lambda w: get_summary_job(w.task, w.directory).files,
    output:
        plan.get_summary_path("{task}", "{directory}"),
        plan.get_values_path("{task}", "{directory}"),
        plan.get_image_list_path("{task}", "{directory}"),
    log:
        REPORT_LOGS / "{directory}/{task}.log",
    wildcard_constraints:
        directory=build_constraint(SUMMARY_DIRECTORIES),
    params:
        stage="saco.study.stages.summarise:summarise",
        job=lambda w: get_summary_job(w.task, w.directory),


use rule base_job as summary with:
    """Concatenate the summaries of all tasks."""
    input:
        summaries=SUMMARIES,
    output:
        report(TABLES / "summary.csv", caption="captions/item.rst", category="Data", labels={"name": "summary.csv"}),
    log:
        REPORT_LOGS / "summary.log",
    params:
        stage="saco.report.comparison:join_summaries",
        caption=f"Every measure with its 95% interval. {BACKBONE_NOTE}",


use rule base_job as vs_paper with:
    """Compare the measured values with the published ones."""
    input:
        summaries=SUMMARIES,
        a_score_file=plan.get_scores_path(next(iter(shards))),
    output:
        report(TABLES / "vs_paper.csv", caption="captions/item.rst", category="Data", labels={"name": "vs_paper.csv"}),
    log:
        REPORT_LOGS / "vs_paper.log",
    params:
        stage="saco.report.comparison:compare_with_paper",
        caption=f"Our numbers beside the published ones. {BACKBONE_NOTE}",
        config=study,
        backbone=plan.backbone,


use rule base_job as table with:
    """Write one table in every format."""
    input:
        upstream=lambda w: tables[w.table].inputs,
    output:
        multiext(str(TABLES / "{table}"), ".csv", ".md", ".tex"),
        report(TABLES / "{table}.html", caption="captions/item.rst", category="Tables", labels={"name": "{table}"}),
    log:
        REPORT_LOGS / "table/{table}.log",
    wildcard_constraints:
        table=build_constraint(tables),
    params:
        stage="saco.report.tables:make_table",
        caption=lambda w: f"{tables[w.table].title}. {BACKBONE_NOTE}",
        spec=lambda w: tables[w.table],
        config=study,
        backbone=plan.backbone,


use rule base_model_job as gallery with:
    """Render a figure that is a grid of images."""
    input:
        upstream=lambda w: galleries[w.figure].files,
    output:
        report(FIGURES / "{figure}.png", caption="captions/item.rst", category="Figures", labels={"name": "{figure}"}),
        FIGURES / "{figure}.pdf",
    log:
        REPORT_LOGS / "gallery/{figure}.log",
    wildcard_constraints:
        figure=build_constraint(galleries),
    priority: -1  # no job depends on a gallery, so it can run last, on otherwise idle cores
    params:
        stage="saco.report.contact_sheet:render_gallery",
        caption=lambda w: f"{galleries[w.figure].heading}. {BACKBONE_NOTE}",
        backbone=study.backbone,
        name=plan.backbone,
        gallery=lambda w: galleries[w.figure],


use rule base_job as chart with:
    """Plot one chart."""
    input:
        upstream=lambda w: charts[w.chart].inputs,
    output:
        report(FIGURES / "{chart}.png", caption="captions/item.rst", category="Figures", labels={"name": "{chart}"}),
        FIGURES / "{chart}.pdf",
    log:
        REPORT_LOGS / "chart/{chart}.log",
    wildcard_constraints:
        chart=build_constraint(charts),
    params:
        stage="saco.report.charts:render_chart",
        caption=lambda w: f"{charts[w.chart].title}. {BACKBONE_NOTE}",
        spec=lambda w: charts[w.chart],
        config=study,
        backbone=plan.backbone,


use rule base_job as comparisons with:
    """Test the paired differences between all methods."""
    input:
        values_of_tasks=[plan.get_values_path(task) for task in plan.tasks],
        common=[plan.get_values_path(task) for task in plan.get_common_tasks()],
    output:
        report(
            TABLES / "comparisons.csv",
            caption="captions/item.rst",
            category="Data",
            labels={"name": "comparisons.csv"},
        ),
    log:
        REPORT_LOGS / "comparisons.log",
    params:
        stage="saco.report.method_comparison:compare_methods",
        caption=f"Paired differences between all methods, with adjusted p-values. {BACKBONE_NOTE}",
        raters=list(study.scorers.raters),


use rule base_model_job as task_pictures with:
    """Render one task's section of index.html."""
    input:
        images=plan.get_image_list_path("{task}"),
        upstream=lambda w: list_token_maps(
            shard.name for method in plan.get_task_methods(w.task) for shard in plan.runs[w.task, method]
        ),
    output:
        plan.get_task_page_path("{task}"),
    log:
        REPORT_LOGS / "task_pictures/{task}.log",
    params:
        stage="saco.report.page:render_task_section",
        backbone=study.backbone,
        task=lambda w: w.task,


use rule base_job as index with:
    """Assemble index.html."""
    input:
        upstream=page.files,
    output:
        plan.report_directory / "index.html",
    log:
        REPORT_LOGS / "index.log",
    params:
        stage="saco.report.page:write_page",
        page=page,
