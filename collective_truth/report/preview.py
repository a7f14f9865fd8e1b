"""What a plan would run."""

import json
from dataclasses import replace

from collective_truth.evidence.withheld import without_secrets
from collective_truth.plan.model import Plan
from collective_truth.report import words
from collective_truth.report.document import Document, Paragraph, Section, Table, bullets
from collective_truth.report.text import as_text


def preview(plan: Plan, format: str) -> str:
    plan = replace(plan, arms=without_secrets(plan.arms))
    if format == "json":
        return json.dumps(plan.to_json())
    trials = sum(arm.repeats for arm in plan.arms)
    extent = f"trials for {plan.duration:g} s" if plan.duration else words.count(trials, "trial")
    title = f"{plan.name}: {extent} of {words.count(len(plan.cases), 'case')}, in {words.count(len(plan.arms), 'arm')}"
    lead = [
        Paragraph(f"{plan.backend}, {words.count(plan.nproc, 'rank')}, cold starts by {plan.cold}. Nothing was run.")
    ]
    rows = [[arm.name, str(arm.repeats), " ".join([arm.asked, *arm.inject]).strip() or "-"] for arm in plan.arms]
    sections = [Section("Arms", [Table(["arm", "trials", "asked"], rows)]), Section("Cases", bullets(plan.cases, 24))]
    return as_text(Document(title, lead, sections))
