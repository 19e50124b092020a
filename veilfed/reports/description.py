"""A plan in plain words, for whoever approves, signs or audits it.

This reads the plan and never runs code that the plan names, so it is safe on a stranger's folder.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from dp.terms import Terms
from veilfed.agreement.terms import RunTerms
from veilfed.audit.findings import Audit
from veilfed.plan.plan import Plan
from veilfed.plan.quorum import Quorum
from veilfed.plan.studies import BuiltInStudyPlan
from veilfed.reports.contribution import cuts_in
from veilfed.reports.membership import at_most, best_accuracy, site_guarantees
from veilfed.text import count, listed, rounded_up

UNITS = {
    "record": "one record",
    "person": "all the records of one person",
    "site": "all the records of one site",
}
MOST_COLUMNS, MOST_CUTS = 200, 3
_SIGNALS_SEEN = " with its signals and weight. The other sites see a summary of those signals."
NO_PRIVACY = (
    "This run has no differential privacy. No noise is added and there is no epsilon: "
    "the model and all that a site sends can reveal its records."
)


@dataclass(frozen=True)
class Description:
    """Whole sentences, under the questions that an officer asks."""

    warnings: list[str]
    work: list[str]
    guarantee: list[str]
    leaves: list[str]
    trust: list[str]
    unprotected: list[str]

    @property
    def sections(self) -> dict[str, list[str]]:
        headed = {
            "Warnings": self.warnings,
            "What the run does": self.work,
            "The guarantee": self.guarantee,
            "What leaves a site": self.leaves,
            "Who is trusted": self.trust,
            "What is public or unprotected": self.unprotected,
        }
        return {heading: sentences for heading, sentences in headed.items() if sentences}


def describe(run: RunTerms, terms: Sequence[Terms]) -> Description:
    """Where the sites' terms differ, the weakest is stated."""
    fallback = max((t.fallback_guarantee or 0 for t in terms), default=0)
    return Description(
        plan_warnings(run, terms),
        _work(run.plan),
        _guarantee(run.plan, terms),
        _leaves(run),
        _trust(run.plan, run.quorum, fallback),
        _unprotected(run),
    )


def describe_audit(audit: Audit) -> Description:
    described = describe(audit.terms, list(audit.site_terms))
    early = f"The run did not reach its last round. The reason given is {audit.ending!r}."
    more = [early] * audit.ended_early + [_simulated(audit.terms.plan)] * audit.agreement.simulated
    cuts = [f"{site}: {notice}" for site, notice in cuts_in(audit).items()]
    if len(cuts) > MOST_CUTS:
        cuts = [f"The weights of {len(cuts):,} sites ended cut. The report says why."]
    work = list(described.work)
    if request := audit.request:
        body = request.body
        work.append(
            f"The analyst {request.analyst.name} asked for it on {body.time:%Y-%m-%d}, on the data "
            f"set {body.data}, and receives the result. The purpose given is {body.purpose!r}."
        )
    return replace(described, warnings=described.warnings + more + cuts, work=work)


def _simulated(plan: Plan) -> str:
    if not plan.privacy.enabled:
        return "This is a simulation. One machine held all the data."
    return (
        "This is a simulation. One machine held all the data, and the noise follows from a known "
        "seed, so nobody was protected: the seed in run.json undoes the noise. "
        "Test metrics, and settings chosen by comparing runs, lie "
        "outside the guarantee."
    )


def privacy_line(simulated: bool, guarantee: float, delta: float) -> str:
    figures = f"epsilon {rounded_up(guarantee)} a site, delta {delta:g}"
    if simulated:
        return (
            "Privacy: none. This is a simulation, and the seed in its folder undoes the noise. "
            f"Deployed, the same noise gives {figures}."
        )
    return f"Privacy: {figures}."


def plan_warnings(run: RunTerms, terms: Sequence[Terms]) -> list[str]:
    plan, sizes, privacy, quorum, warnings = run.plan, run.sizes, run.plan.privacy, run.quorum, []
    fallback = max((t.fallback_guarantee or 0 for t in terms), default=0)
    update = "noised update" if privacy.enabled else "update"
    if not privacy.enabled:
        warnings.append(NO_PRIVACY)
    if plan.aggregation.protection == "none":
        warnings.append(f"There are no masks: the coordinator sees each site's own {update}.")
    elif quorum.min_sites == 2:
        warnings.append(
            f"With only two sites in a sum, each can work out the other's {update} from the "
            "result. The masks hide it from the coordinator alone."
        )
    if fallback:
        warnings.append(
            f"The noise is shared. If {quorum.colluders + 1} or more sites collude, with or "
            f"without the coordinator, epsilon is up to {rounded_up(fallback)} rather than "
            f"{privacy.epsilon:g}."
        )
    units = len(sizes) if plan.unit == "site" else max(sizes.values())
    if privacy.enabled and privacy.delta * units >= 1:
        warnings.append(
            f"Delta {privacy.delta:g} is not below 1 in {units:,}, the number of {plan.unit}s it "
            "has to protect. Choose a smaller delta."
        )
    return warnings


def _work(plan: Plan) -> list[str]:
    task = plan.task
    targets = {"segmentation": " each image's mask", "next-token": " how each text goes on"}
    target = targets.get(task.kind, " each record's label")
    if task.label or task.ranges:
        target = f" {listed(map(repr, task.label_columns), MOST_COLUMNS)}"
    aim = f"train one model, in {count(plan.rounds, 'round')}, to predict{target}"
    if plan.statistics:
        aim = "add up statistics of their records"
    elif plan.study:
        queries = "one sum" if plan.rounds == 1 else f"up to {plan.rounds:,} sums"
        aim = f"run the study {plan.study.name!r}, which asks for {queries} over their records"
        if isinstance(plan.study, BuiltInStudyPlan):
            aim = f"{plan.study.in_words()}. That takes {queries} over their records"
    elif plan.evaluation:
        aim = f"measure how well a given model predicts{target}"
    sentences = [f"The sites together {aim}. Each works on its own records and sends none of them."]
    for where in filter(None, (table and table.where for table in (plan.study, plan.filter))):
        sentences.append(f"Only the rows for which {where!r} holds are counted.")
    if task.columns:
        sentences.append(f"The run uses these columns: {listed(plan.read_columns, MOST_COLUMNS)}.")
    if task.columns and task.id:
        sentences.append(f"The column {task.id!r} tells whose each row is, and never leaves.")
    return sentences


def _guarantee(plan: Plan, terms: Sequence[Terms]) -> list[str]:
    privacy = plan.privacy
    if not privacy.enabled:
        return []
    unit = UNITS[plan.unit]
    if plan.unit == "person":
        unit += f" (the rows that share a value of {plan.task.id!r})"
    odds = f", 1 in {1 / privacy.delta:,.0f}," if 1e-12 <= privacy.delta <= 0.01 else ""
    change = "any change to" if plan.unit == "site" else "adding or removing"
    sentences = [
        f"The whole run costs each site at most epsilon {privacy.epsilon:g}, with delta "
        f"{privacy.delta:g}, for {change} {unit}.",
        f"Epsilon limits how much one {plan.unit} can affect the results: the smaller, the more "
        f"private. Delta{odds} is a small allowance beyond that limit.",
    ]
    sites = site_guarantees(terms) or [[(privacy.epsilon, privacy.delta)]]
    if (right := at_most(best_accuracy, sites)) != "100.0%":
        secret = f"whether a certain {plan.unit} was used"
        secret = "which of two sets of records a site holds" if plan.unit == "site" else secret
        sentences.append(
            f"Suppose that somebody guesses {secret}, and is right half the time by chance. With "
            f"this run's results, and while that epsilon holds, they are right at most {right} of "
            "the time."
        )
    else:
        sentences.append(
            f"So large an epsilon hardly limits a test for one {plan.unit}'s presence."
        )
    if terms:
        sentences.append(
            f"A site releases its results at most {count(max(t.cap for t in terms), 'time')}, and "
            "then stops. A release counts even if its round fails and is tried again."
        )
    sentences.append(
        "The guarantee is per site. Someone with records at two sites is protected less, because "
        "the two epsilons add up."
    )
    if plan.unit == "person":
        sentences.append(f"Each computation reads at most {plan.most_rows} of a person's rows.")
    if plan.unit == "record":
        sentences.append("Someone with several records at one site is protected less than this.")
    return sentences


def _leaves(run: RunTerms) -> list[str]:
    plan, private = run.plan, run.private
    noised = "exact, with no noise"
    if private:
        noised = "clipped and noised"
        if plan.shares_noise:
            noised = "clipped and with the site's share of the noise"
    cover = {
        "none": "It is sent in the clear",
        "masks": "It is scrambled by masks, so that only the total over the sites can be read",
        "masks+he": "It is scrambled by masks, and then encrypted",
    }[plan.aggregation.protection]
    leaves = [
        f"In each round that it joins: its update, which is a suggested change to the model, "
        f"{noised}. {cover}. The site's weight, and any totals that the training method needs, "
        "travel with it."
    ]
    if plan.study:
        leaves = [f"For each query: one sum over its records, {noised}. {cover}."]
    elif plan.study_table:
        subject = "its columns' values" if plan.statistics else "how the model does on its records"
        leaves = [f"One table of counts and sums of {subject}, {noised}. {cover}."]
    elif plan.model.name == "additive":
        leaves = [
            "In each round that it joins: a histogram of its records, or of the model's errors on "
            f"them, by each column's values, {noised}. {cover}."
        ]
    if not plan.study_table and (last := plan.training.calibration_rounds):
        leaves.append(
            f"In the last {'round' if last == 1 else count(last, 'round')}, in place of that: sums "
            "of the model's errors, protected in the same way. They correct the risks that it "
            "predicts."
        )
    if "accuracy" in run.leaves:
        held_out, scored = run.demand.validation_share, f"all of its {plan.unit}s"
        if held_out:
            scored = f"the {100 * held_out:.3g}% of its {plan.unit}s that it keeps for validation"
        leaves.append(
            f"{'Noised' if private else 'Exact'} counts of right and wrong answers on {scored}, "
            "and the accuracy and the weight that follow from them."
            + (
                f" They take {100 * (plan.privacy.score_share or 0):.3g}% of this run's budget."
                if private and not held_out
                else ""
            )
        )
    if "centre" in run.leaves:
        leaves.append(
            f"With some of those counts, the model's average answer for its {plan.unit}s"
            f"{', noised with them' if private else ''}. The ledger calls this a centre."
        )
    if "cosine" in run.leaves:
        leaves.append(
            f"One number for how {'private ' if private else ''}training changed the model's "
            "first layer. The ledger calls this a cosine."
        )
    if "load" in run.leaves:
        leaves.append(
            "The load on its processor and memory, with no noise and outside any guarantee."
        )
    leaves.append(
        "Its signed ledger, with the approver's name and the purpose."
        + " Also the keys with which the sites set up their masks, which tell nothing of a record."
        * (plan.aggregation.protection != "none")
    )
    return leaves


def _trust(plan: Plan, quorum: Quorum, fallback: float) -> list[str]:
    trust = []
    allies = f" with {count(quorum.colluders, 'site')} on its side" if quorum.colluders else ""
    if plan.privacy.enabled and not plan.shares_noise:
        trust.append(
            "Epsilon rests on nobody else. Each site adds all of its own noise, so the guarantee "
            "holds even if the coordinator and all other sites collude."
        )
    elif plan.privacy.enabled:
        trust.append(
            f"Each site adds only 1/{quorum.honest} of the noise (by variance), and relies on the "
            f"others for the rest. So epsilon holds only while no {quorum.colluders + 1} sites "
            "collude, with or without the coordinator."
            + (f" If they do, the fallback epsilon is {rounded_up(fallback)}." if fallback else "")
        )
    if plan.aggregation.protection != "none":
        trust.append(
            f"Even a cheating coordinator{allies} sees an update only in one sum, which has at "
            f"least {count(quorum.honest, 'honest update')} in it. But it can compare sums, or "
            f"send crafted {'queries' if plan.study_table else 'models'}, and so learn more about "
            "one site. The masks do not prevent that."
            + " Epsilon still holds."
            * plan.privacy.enabled
        )
    if plan.aggregation.protection != "none" and plan.aggregation.asynchronous:
        trust.append(
            "Rounds are asynchronous, so one sum can hold updates to different models. That makes "
            "it easier for a cheating coordinator to single out one update. Epsilon still holds."
        )
    if plan.aggregation.protection == "masks+he":
        varies = bool(plan.study) or plan.model.name == "additive"
        trust.append(
            "A coordinator that follows the protocol sees neither the sums nor the model, unless a "
            "site gives it the key that all sites hold."
            + " It does see each query's size and share of the budget."
            * varies
        )
    if named := plan.own_code:
        trust.append(
            f"The plan's own code ({', '.join(named)}). It runs at each site with access to the "
            "records, so read it before approving."
        )
    if plan.model.name == "module":
        trust.append("The model that each party passes from Python. No digest covers its code.")
    trust.append(
        "Each site's own machine is trusted. A ledger shows what the software recorded, and no "
        "audit can prove "
        f"that {'the noise was really added' if plan.privacy.enabled else 'nothing else left'}."
    )
    return trust


def _unprotected(run: RunTerms) -> list[str]:
    plan = run.plan
    holders = (
        "The coordinator and every site get" if run.coordinator_sees_sums else "Every site gets"
    )
    result = "the sums" if plan.study_table else "the trained model"
    return [
        "The plan (columns, ranges, categories and classes), the sites' names and their declared "
        "sizes are known to all parties.",
        "The coordinator sees who took part in each round and when, and each site's ledger"
        + ("." if plan.study_table or plan.model.name == "additive" else _SIGNALS_SEEN),
        f"{holders} {result}, and with it whatever holds for the population as a whole.",
        "Anyone on the network sees the sizes and timing of messages. "
        + (
            "A site answers after a fixed delay, so that its speed reveals nothing about its "
            "records. A late answer could reveal something, and the site counts those."
            if plan.privacy.enabled
            else "How long a site takes to answer depends on its records."
        ),
        "Nothing here stops a site from sending a false update to spoil the result, or the "
        "coordinator from ending the run.",
    ]


def glossary(plan: Plan) -> dict[str, str]:
    """Only the words that this plan gives rise to."""
    words = {
        "Site": "An institution that takes part with its own records.",
        "Coordinator": "The party that runs the rounds and adds up what the sites send.",
        "Round": "Each site that joins sends one result, and the results are added up. A round "
        "that fails is tried again, as a new attempt.",
        "Update": "The change that a site's records suggest to the model: a list of numbers, "
        "also called a vector.",
        "Release": "All that a site sends about its records in one attempt.",
    }
    if plan.privacy.enabled:
        words["Epsilon, delta"] = (
            f"Epsilon limits how much one {plan.unit} can affect the results. The smaller it is, "
            "the more private they are. Delta is a small allowance beyond that limit."
        )
        words["Clipped, noised"] = (
            f"Each {plan.unit}'s effect is cut to a fixed size, and random numbers are added to "
            "hide it. Epsilon comes from this."
        )
    if plan.aggregation.protection != "none":
        words["Masks"] = (
            "Random numbers that make one site's update unreadable, and cancel when the sites' "
            "updates are added up."
        )
    if plan.study_table:
        words["Update"] = "The sum that a site sends for one query: a list of numbers."
    elif plan.model.name != "additive":
        words["Signals"] = (
            "The few figures that a site sends beside its update, such as an accuracy. "
            "They can set its weight, which is how much its update counts."
        )
    return words | {
        "Collude": "To pool what each party knows, against the rules. An honest site does not.",
        "Ledger": "A site's signed list of its releases, each written before it leaves.",
        "Plan, roster": "The settings of the run, and the list of its parties with their keys.",
        "Digest": "A fingerprint that changes with any change to what it covers. The run digest "
        "covers the plan and the roster.",
    }
