"""A stand-in for the `buildkite-agent` command. It follows the source of version 4.

The build's state is files under FAKE_BUILD, which `fake_agent_build.Build` plays. What Buildkite's
server decides, such as its limits and a step's outcome, follows the documentation.
"""

import argparse
import json
import os
import re
import shutil
import site
import sys
import time
from fnmatch import fnmatchcase
from pathlib import Path

_SECRET_NAME = re.compile(
    r".*_(PASSWORD|SECRET|TOKEN|(PRIVATE|SSH|ACCESS|SECRET|API)_KEY|CONNECTION_STRING)"
)
_EXPANSION = re.compile(r"\\\\|\\\$|\$\$|\$\(|\$\{(\w+)(?:(:?-)([^}]*))?\}|\$([A-Za-z]\w*)|\$\{")


def interpolate(value, environ):
    """Expand variables in every key and value, as an upload does."""
    if isinstance(value, dict):
        return {interpolate(key, environ): interpolate(value[key], environ) for key in value}
    if isinstance(value, list):
        return [interpolate(item, environ) for item in value]

    def expand(match):
        if match[0] == "${":
            raise ValueError(f"the upload cannot interpolate {value!r}")
        if not (name := match[1] or match[4]):
            return "$" if match[0] in ("$$", "\\$") else match[0]
        unset = name not in environ or (match[2] == ":-" and not environ[name])
        return (match[3] or "") if unset else environ[name]

    return _EXPANSION.sub(expand, value) if isinstance(value, str) else value


def ungrouped(steps):
    """Replace each group by its members, which inherit its dependencies and conditions."""
    flat = []
    for step in steps:
        if step == "wait":
            flat.append({"wait": None})
        elif "group" in step:
            inherited = {name: step[name] for name in ("depends_on", "if", "skip") if name in step}
            flat += [inherited | member for member in ungrouped(step["steps"])]
        else:
            flat.append(step)
    return flat


def secrets_in(variables):
    return [v for name, v in variables.items() if _SECRET_NAME.fullmatch(name) and len(v) >= 6]


def redacted(text):
    for secret in secrets_in(os.environ):
        text = text.replace(secret, "[REDACTED]")
    return text


def upload(state, options):
    """Upload the named files, or else standard input. Only an empty file is an error."""
    site.main()  # This program starts sooner without site-packages, which only YAML needs.
    import yaml

    texts = [Path(name).read_text() for name in options.words]
    if not all(texts):
        sys.exit("pipeline file is empty")
    documents = [
        document for text in texts or [sys.stdin.read()] for document in yaml.safe_load_all(text)
    ]
    for pipeline in filter(None, documents):
        written = pipeline["steps"] if isinstance(pipeline, dict) else pipeline
        steps = ungrouped(interpolate(written, os.environ))
        own = {k: str(v) for step in steps for k, v in step.get("env", {}).items()}
        own = {name: value for name, value in own.items() if not re.fullmatch(r"\$\w+", value)}
        if secrets_in(own) or redacted(json.dumps(steps)) != json.dumps(steps):
            sys.exit("the pipeline contains secrets, and cannot be uploaded to Buildkite")
        if sum(step.get("parallelism", 1) for step in steps) > 500:
            sys.exit("The number of jobs in this upload exceeds the limit of 500")
        keys = [step["key"] for step in steps if "key" in step]
        if len(set(keys)) < len(keys) or any((state / "steps" / key).exists() for key in keys):
            sys.exit("A key has already been used by another step in this build")
        (state / "uploads" / f"{time.time_ns()}.json").write_text(json.dumps(steps))


def download(state, options):
    """Download the artifacts that match a pattern, in which `*` crosses folders too."""
    pattern, folder = options.words
    if not Path(folder).is_dir():
        sys.exit(f"could not find information about destination: {folder}")
    shelves = ["retried", "artifacts"] if options.include_retried_jobs else ["artifacts"]
    found = [
        (file, file.relative_to(job))
        for shelf in shelves
        for job in (state / shelf).iterdir()
        for file in job.rglob("*")
        if file.is_file() and fnmatchcase(str(file.relative_to(job)), pattern)
    ]
    if not found:
        sys.exit("fatal: failed to download artifacts: no artifacts found for downloading")
    for file, name in found:
        Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, Path(folder, name))


def annotate(state, options):
    body = redacted(options.words[0] if options.words else sys.stdin.read())
    if len(body.encode()) > 2**20 or len(options.context) > 100:
        sys.exit("The annotation is too large")
    if options.style not in ("success", "info", "warning", "error"):
        sys.exit("The style is not valid")
    (state / "annotations" / options.context).write_text(json.dumps([options.style, body]))


def remove_annotation(state, options):
    if not (file := state / "annotations" / options.context).exists():
        sys.exit("404 Not Found")
    file.unlink()


def set_meta_data(state, options):
    key, value = options.words if options.words[1:] else (*options.words, sys.stdin.read())
    if not value.strip() or len(value.encode()) > 100 * 1024:
        sys.exit("The value is empty, or too large")
    (state / "meta-data" / key).write_text(redacted(value))


def get_meta_data(state, options):
    file = state.with_name(options.build or state.name) / "meta-data" / options.words[0]
    if not file.exists() and options.default is None:
        sys.exit("404 Not Found")
    print(file.read_text() if file.exists() else options.default)


def get_step(state, options):
    if not (folder := state / "steps" / options.step).exists():
        sys.exit("404 Not Found")
    print((folder / options.words[0]).read_text())


_COMMANDS = {
    "pipeline upload": upload,
    "artifact download": download,
    "annotate": annotate,
    "annotation remove": remove_annotation,
    "meta-data set": set_meta_data,
    "meta-data get": get_meta_data,
    "step get": get_step,
}


def main():
    state = Path(os.environ["FAKE_BUILD"])
    for variable in ("BUILDKITE_AGENT_ACCESS_TOKEN", "BUILDKITE_JOB_ID"):
        if not os.environ.get(variable):
            sys.exit(f"Missing {variable}")
    length = 1 if sys.argv[1] == "annotate" else 2
    name = " ".join(sys.argv[1 : 1 + length])
    if (state / "outages" / name).exists():
        sys.exit("POST https://agent.invalid/v3: 503 Service Unavailable")
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--include-retried-jobs", action="store_true")
    parser.add_argument("--context", default="default")
    for option in ("--style", "--default", "--build", "--step"):
        parser.add_argument(option)
    _COMMANDS[name](state, parser.parse_intermixed_args(sys.argv[1 + length :]))


if __name__ == "__main__":
    main()
