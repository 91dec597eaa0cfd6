import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_the_wheel_runs_a_search_outside_the_checkout(run_script, tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", tmp_path]
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True)
    installed = tmp_path / "site-packages"
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(installed)
    assert sorted(path.parent.name for path in installed.glob("*/py.typed")) == [
        "runtime",
        "searchers",
        "tuner",
    ]
    source = """
        import tuner as tune
        results = tune.Tuner(lambda config: {"from": tune.__file__}, run_config=tune.RunConfig(verbose=0)).fit()
        print(results[0].metrics["from"])
    """
    assert run_script(source, env={"PYTHONPATH": str(installed)}).stdout.startswith(str(installed))
