"""`report`: writes an offline HTML report of one run, or a comparison of several."""

from collections.abc import Sequence
from pathlib import Path

from lit_vision.config.build import build_data_and_classifier
from lit_vision.config.loading import parse_config
from lit_vision.experiments.comparison import compare_runs
from lit_vision.inference.predictor import Predictor
from lit_vision.reporting.html import render_comparison_page, render_run_page
from lit_vision.reporting.report_data import collect_report_data
from lit_vision.reporting.run_record import FinishedRun
from lit_vision.support.console import log_info, log_warning
from lit_vision.support.errors import InputError, require
from lit_vision.support.files import encode_utf8
from lit_vision.support.outputs import OutputWriter


def report(
    runs: list[Path], output: Path = Path("report.html"), overwrite: bool = False, trust: Sequence[str] = ()
) -> None:
    """Write an offline HTML report of a finished run, or compare several runs.

    Args:
        output: The HTML file to write.
        overwrite: Replace an output file that was edited or that this command did not write.
    """
    finished_runs = [FinishedRun(path.expanduser()) for path in runs]
    first_run = finished_runs[0]
    # A run's own page is recorded under "fit", so that no other page can replace it.
    is_run_page = len(finished_runs) == 1 and output.resolve() == first_run.directory.report.resolve()
    data_sources = [run.config["data"]["source"] for run in finished_runs]
    writer = OutputWriter("fit" if is_run_page else "report", overwrite, data_sources)
    with writer.open_file(output) as file:
        if len(finished_runs) > 1:
            comparisons = compare_runs(finished_runs)
            log_info("\n".join(comparisons))
            page = render_comparison_page([[run] for run in finished_runs], comparisons)
        else:
            _ensure_report_data(first_run, trust)
            page = render_run_page(first_run)
        file.write(encode_utf8(page))
    log_info(str(output), topic="Written")


def _ensure_report_data(run: FinishedRun, trust: Sequence[str]) -> None:
    """Recompute the report data if the run has none. If its dataset is unavailable, log a warning."""
    if run.report_data or not run.metrics:
        return
    try:
        trust_flags = [f"--trust={module}" for module in trust]
        config = parse_config("test", [f"--ckpt_path={run.directory.best_checkpoint}", *trust_flags])
        data, model = build_data_and_classifier(config, config.checkpoint)
        model = Predictor(model).model  # moves it to the default device
        require(data.index.fingerprint == run.summary["data_fingerprint"], "the run's data has changed")
        indices = data.splits[run.split][: run.metrics["count"]]
        run.report_data = collect_report_data(model, data, indices, None)
    except InputError as error:
        log_warning(f"the report has no per-class results or example images: {error}")
