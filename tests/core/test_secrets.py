"""Keys, tokens and passwords are in nothing that tune stores, prints or exports."""

import base64
import itertools
import json
import os
import random
import re
import shlex
import shutil
import sqlite3
import string
import subprocess
import sys
import urllib.request
import uuid
from pathlib import Path

import pytest
import yaml

from tests.helpers import METRIC, REPOSITORY, environment, knob_study, start, tune, tune_json
from tuner._core.secrets import masked_command
from tuner._deploy.formats import FORMATS
from tuner._deploy.secret_variables import variables_in
from tuner._measure.job import Job
from tuner._measure.scenarios import scenario_of

KEY, PASSWORD = "sk-0123456789abcdef", "s3cret-Word"
COMMAND = ["sh", "job.sh", "{knob}", "--api-key", KEY, f"postgresql://ada:{PASSWORD}@db/jobs"]
STUDY = ["--study", "keys", "--space", "space.toml", *METRIC, "--", *COMMAND]
EARLIER = REPOSITORY / "tests/fixtures/format-2"


@pytest.mark.quick
@pytest.mark.parametrize(
    "line",
    [
        "train.py --api-key SECRET --epochs 3",
        "train.py --api_key=SECRET --hf-token SECRET --wandbApiKey SECRET -password SECRET",
        "train.py --db-password 'SECRET' --client-secret SECRET --aws-secret-access-key SECRET --token SECRET",
        "env PGPASSWORD=SECRET HF_TOKEN=SECRET train.py db.password=SECRET +logger.api_key=SECRET",
        "train.py --db postgresql://ada:SECRET@db:5432/jobs redis://:SECRET@cache https://SECRET@git/model.git",
        "train.py '--data=https://store/x?part=1&api_key=SECRET&size=2' 'https://store/x?X-Amz-Signature=SECRET'",
        "train.py --api-keys SECRET SECRET --api-key-2 SECRET --token-value SECRET WANDB.API_KEY SECRET",
        "train.py --model_args token=SECRET,pretrained=gpt2 -H X-API-Key:SECRET 'Authorization: ApiKey SECRET'",
        "train.py 'ada:SECRET@tcp(db)/jobs' --with-password SECRET --stripe-key SECRET --opts db.password SECRET",
        "train.py --dsn 'host=db password=SECRET user=ada'",
        """train.py --config '{"api_key": "SECRET", "rate": 1}' --header 'Authorization: Bearer SECRET'""",
        """sh -c 'train.py --token SECRET --key="SECRET" && echo done'""",
    ],
)
@pytest.mark.parametrize("secret", ["hunter2", "4a_Z.x%2F-", "a@b"])
def test_a_secret_is_masked_and_nothing_else(line, secret):
    if "https://SECRET@" in line and "@" in secret:
        line = line.replace("https://SECRET@", "")
    masked = masked_command(shlex.split(line.replace("SECRET", secret)))
    assert list(masked) == shlex.split(line.replace("SECRET", "***")) and masked_command(masked) == masked


@pytest.mark.quick
def test_what_only_looks_like_a_secret_stays():
    line = (
        "run.py --max-tokens 5 --eos-token '</s>' --tokenizer bert --token-file t.txt --monkey see --key certs/a.pem "
        "--use-auth-token --epochs 3 --password-file p --api-key {key} postgresql://ada@db/jobs --two-pass yes "
        "--keys a,b --low-pass 30 --sig 0.5 --secret-size 32 --no-auth app:app --use_auth_token data.csv "
        "--pad-token [PAD] get_password.py data --model resnet18.a1_in1k sentence-transformers/all-MiniLM-L6-v2 "
        "HuggingFaceTB/SmolLM2-135M-Instruct facebook/wav2vec2-base-960h resnext50_32x4d HalfCheetah-v4 CIFAR100 "
        "mistralai/Mixtral-8x7B-v0.1 AutoModelForSequenceClassification --lr 1e-5 -j4 --size 3x224x224 [1,2] "
        "--device cuda:0 -b 0.0.0.0:{port} main:create_app() -k uvicorn.workers.UvicornWorker -p 8000 "
        "runs/2027-01-02_12-30 runs/8f3a9c1b/x /tmp/tmpa8_d9x/out ../b ~/c . 'My Data/x.csv' données 'data/*.jpg' "
        "--sort-key length --pad-token eos --split 'train[:10%]' train+validation llama3.2:3b runs/lr=0.1/seed=1 "
        "trainer.max_epochs=3 --url https://example.org/v1/predict?n=2 s3://bucket/data/train.parquet "
        "--batch-size={batch_size} OMP_NUM_THREADS=2 sh -c 'x --token $TOKEN --hf-token $(cat file) > out.txt'"
    )
    assert list(masked_command(shlex.split(line))) == shlex.split(line)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("line", "masked"),
    [
        (
            "--smtp-pass lovely --pwd=lovely --sign-key length --pin 1234",
            "--smtp-pass *** --pwd=*** --sign-key *** --pin ***",
        ),
        ("--auth ada:lovely -u ada:lovely --login adam lovely", "--auth *** -u *** --login *** ***"),
        (
            "--epochs ${EPOCHS:-10} --db ${DB_PASS:-lovely} --pw ${X:-lovely}",
            "--epochs ${EPOCHS:-10} --db *** --pw ***",
        ),
        ("-p lovely -plovely9 db.pwd lovely smtp=ada:lovely@mail.org", "-p *** -p*** db.pwd *** smtp=***"),
        (
            "--api-key-prod lovely --token-hub lovely --phrase 'a b c'",
            "--api-key-prod *** --token-hub *** --phrase ***",
        ),
        ("-x hf_Qw3Er5Ty7Ui9Op1As eyJhbGci.eyJzdWIi.c2ln ABCD-1234-EFGH-5678", "-x *** *** ***"),
        (
            "--notify https://chat.invalid/hooks/T0/B0/q8Wm2Vb7RwP https://api.invalid/?code=q8Wm2Vb7",
            "--notify *** ***",
        ),
        ("--words 'correct horse battery staple'", "--words ***"),
        ("""--config '{"db": {"pw": "lovely"}}' --args a=1,pwd=lovely""", "--config *** --args a=***"),
        ("""sh -c 'run --pwd "a b" -x q8Wm2Vb7RwP > log'""", """sh -c 'run --pwd "***" -x *** > log'"""),
        ("""python -c 'go("q8Wm2Vb7RwP", pwd="lovely")'""", """python -c 'go("***", pwd="***")'"""),
    ],
)
def test_what_is_not_plainly_harmless_is_masked(line, masked):
    command = masked_command(["run", *shlex.split(line)])
    assert list(command[1:]) == shlex.split(masked) and masked_command(command) == command


@pytest.mark.quick
@pytest.mark.parametrize(
    "words",
    [
        ["--password=Sum,mer=2024"],
        ["--user", "admin:Happy2024", "-u", "admin:2024", "--creds=scott/mer2024", "--pswd", "Summer2024"],
        ["--env", "DB_PASS", "Summer2024", "--header", "X-Api-Key", "Summer2024", "--passwords", "a", "Summer2024"],
        ['[{"name": "DB_PASSWORD", "value": "Summer2024"}]', "--x", "Xk29fjQ81mzP2024.abc", "2024-9f3a-77c1-0bde"],
        ["bash", "-lc", "run --password \\\n Summer2024 --pwd Sum\\;mer2024 --pwd 'Sum'mer2024"],
        ["python", "-c", "password = 'Summer2024'; os.environ['DB_PASSWORD'] = 'Summer2024'"],
        ["--x", "Aba" * 200 + "2024!", "a=" * 2000 + "2024"],
    ],
    ids=range(7),
)
def test_no_part_of_an_awkward_secret_is_left(words):
    command = masked_command(["run", *words])
    assert "2024" not in " ".join(command) and masked_command(command) == command


@pytest.mark.quick
def test_a_random_token_is_masked_under_any_name_and_in_any_place():
    draw = random.Random(0)
    makers = [
        lambda: "".join(draw.choices(string.ascii_letters + string.digits, k=32)),
        lambda: "".join(draw.choices(string.ascii_lowercase + string.digits, k=20)),
        lambda: draw.randbytes(8).hex(),
        lambda: base64.b64encode(draw.randbytes(31)).decode(),
        lambda: base64.urlsafe_b64encode(draw.randbytes(30)).decode(),
        lambda: str(uuid.UUID(bytes=draw.randbytes(16))),
    ]
    for token in (make() for make in makers for _ in range(100)):
        for form in ("--x={}", "{}", "a.b={}", "https://host/v1/{}", "https://host/?q={}", "a=1,b={}", '["{}"]'):
            assert token[4:-4] not in masked_command(["run", form.format(token)])[1]


@pytest.mark.quick
def test_no_variable_of_the_shells_stands_in_for_a_masked_value():
    command = masked_command(["run", "--pwd", "lovely", "--path", "a b c", "x y z", "--db-pass", "lovely"])
    assert variables_in(command) == ["PWD_VALUE", "PATH_VALUE", "ARGUMENT_VALUE", "DB_PASS"]


@pytest.mark.quick
def test_a_password_may_hold_a_slash_or_a_space():
    masked = masked_command(["env", "PGPASSWORD=a b", "postgresql://ada:ab/cd@db/jobs"])
    assert masked == ("env", "PGPASSWORD=***", "postgresql://ada:***@db/jobs")


@pytest.mark.parametrize(("option", "value"), [("--obs-key", "Camera"), ("--prompt", "Write a poem ")])
def test_a_masked_value_that_may_choose_the_work_is_not_resumed_across(option, value):
    study = ["--trials", 1, *METRIC, "--", "sh", "-c", "echo cost: 1", option]
    assert value not in tune(*study, f"{value}1").stdout
    assert "stored result" in tune(*study, f"{value}1").stdout
    assert "cannot be resumed" in tune(*study, f"{value}2", code=2).stderr


def test_values_under_unknown_names_are_in_no_file_and_are_named_once():
    secrets = {"--smtp-pass": "lovelyday", "-z": "xq_Zk3Lm9Vb2RwP7", "--notify": "https://chat.invalid/T0/q8Wm2Vb7RwP"}
    study = [*knob_study('echo "$@"; echo "${7##*/}"; echo "cost: $((10 - $1))"'), *itertools.chain(*secrets.items())]
    done = tune("-v", *study)
    shown = done.stdout + done.stderr
    everything = "".join([shown, everything_in_files(), *every_export().values()])
    assert [each for each in ("lovelyday", "Zk3Lm9", "q8Wm2V") if each in everything] == []
    assert shown.count("Masked, since they may be secrets: the value of smtp-pass, the value of z, the") == 1
    assert "stored result" in tune(*[str(word).replace("lovelyday", "renewed") for word in study]).stdout


def test_the_files_that_travel_hold_no_command_and_verify_finds_it_in_the_study():
    tune(*knob_study(), "--flavour", "vanilla")
    for name in ("best.env", "launch.sh"):
        assert not re.search("job.sh|vanilla", Path("studies/knob", name).read_text())
    assert "sh job.sh '{knob}' --flavour vanilla" in tune("verify", "studies/knob/best.env").stdout
    shutil.move("studies/knob/best.env", "moved.env")
    assert "Verified" in tune("verify", "moved.env").stdout
    shutil.rmtree("studies")
    assert "Give the command after --" in tune("verify", "moved.env", code=2).stderr
    assert "Verified" in tune("verify", "moved.env", "--", "sh", "job.sh", "{knob}").stdout


def test_a_command_that_is_given_as_one_word_is_refused_without_its_secret():
    assert "--api-key *** is not a program" in tune("--", f"python job.py --api-key {KEY}", code=2).stderr


def test_a_secret_in_a_space_is_refused():
    Path("space.toml").write_text(f"[env]\nHF_TOKEN = '{KEY}'\nN = [1, 2]")
    told = tune("--space", "space.toml", "--dry-run", "--", "true", code=2).stderr
    assert "HF_TOKEN holds a secret" in told and KEY not in told


def everything_in_files():
    return b"".join(path.read_bytes() for path in Path("studies").rglob("*") if path.is_file()).decode(errors="replace")


def every_export():
    tune("report", "-o", "trials.csv"), tune("report", "-o", "page.html")
    exports = {name: tune("export", "--format", name).stdout for name in FORMATS}
    return exports | {name: Path(name).read_text() for name in ("trials.csv", "page.html")}


def assert_no_secret(*texts):
    assert [text[:200] for text in texts if KEY in text or PASSWORD in text] == []


def test_a_study_keeps_no_secret_and_its_exports_take_them_from_the_platform():
    for name in ("space.toml", "job.sh"):
        shutil.copy(EARLIER / name, name)
    done, exports = tune("-v", *STUDY), every_export()
    assert "called with 2 --api-key ***" in done.stdout
    assert_no_secret(done.stdout, done.stderr, everything_in_files(), *exports.values())
    private = ["studies/tune.db", "studies/.artifacts", "page.html", *Path("studies/keys/logs").iterdir()]
    assert [path for path in private if os.stat(path).st_mode & 0o077] == []

    container = yaml.safe_load(exports["k8s"])["spec"]["template"]["spec"]["containers"][0]
    assert container["args"][-2:] == ["$(API_KEY)", "postgresql://ada:$(PASSWORD)@db/jobs"]
    assert [each["valueFrom"]["secretKeyRef"]["key"] for each in container["env"]] == ["API_KEY", "PASSWORD"]
    assert "EnvironmentFile=" in exports["systemd"] and '"--api-key" "${API_KEY}"' in exports["systemd"]
    in_image = json.loads(re.search("^CMD (.*)", exports["docker"].replace("/opt/tune", "studies/keys"), re.M)[1])
    printed = ["sh", "-c", f"{sys.executable} -m tuner {re.search('tune (run .*)', done.stdout)[1]}"]
    for command in (in_image, printed):
        ran = subprocess.check_output(command, env=os.environ | {"API_KEY": KEY, "PASSWORD": PASSWORD}, text=True)
        assert ran.startswith(f"called with 5 {' '.join(COMMAND[3:])}")
        assert "API_KEY" in subprocess.run(command, capture_output=True, text=True).stderr

    assert "stored result" in str(tune_json(*[word.replace(KEY, "sk-renewed") for word in STUDY])["warnings"])
    assert "Give the whole command" in tune("verify", "studies/keys/best.env", code=2).stderr
    verified = tune("verify", "studies/keys/best.env", "--", *COMMAND)
    assert_no_secret(verified.stdout, verified.stderr, tune("--wait", *COMMAND, code=2).stderr)


@pytest.fixture
def earlier():
    """A study that the release of format 2 made. It resumes only on its own kind of host, so it is given this one's."""
    shutil.copytree(EARLIER, ".", dirs_exist_ok=True)
    os.renames("keys", "studies/keys")
    here = json.dumps(scenario_of(Job("metric", sys.executable, ".", command=("sh",))).survey().identity())
    with sqlite3.connect("studies/tune.db") as database:
        database.executescript(Path("study.sql").read_text())
        change = "UPDATE study_user_attributes SET value_json = json_patch(value_json, ?) WHERE key = 'tune:identity'"
        database.execute(change, [here])
    database.close()
    assert KEY in everything_in_files()


def test_an_earlier_study_is_masked_when_it_is_exported_or_verified(earlier):
    exports = every_export()
    assert "TUNE_ARG_knob=5" in exports["env"] and "called with 2 --api-key ***" in exports["page.html"]
    assert_no_secret(*exports.values(), tune("verify", "studies/keys/best.env").stdout)


def test_an_earlier_study_resumes_and_loses_its_secrets(earlier):
    done = tune(*STUDY)
    assert "Faster: 1.80x" in done.stdout and "stored result" in done.stdout
    assert_no_secret(done.stdout, done.stderr, everything_in_files())


def test_the_dashboard_shows_no_secret_of_an_earlier_study(earlier):
    server = start("dashboard", "--port", 0)
    try:
        address = re.search(r"http://127\.0\.0\.1:\d+", server.stdout.readline())[0]
        shown = urllib.request.urlopen(f"{address}/api/studies/1").read().decode()
    finally:
        server.terminate()
        server.communicate()
    assert "Faster: 1.80x" in shown and "--api-key" in shown
    assert_no_secret(shown, everything_in_files())
    assert "Faster: 1.80x" in tune(*STUDY).stdout


def test_a_study_that_was_masked_by_name_alone_loses_the_rest_and_still_tells_its_work_apart():
    def study(token, prompt):
        return [*knob_study('echo "$@"; echo "cost: $((10 - $1))"'), "--db-pass", token, "--prompt", prompt]

    # As the release of format 3 stored it.
    release = "import tuner._core.secrets as s; s._unproven = lambda words: [[] for _ in words]\n"
    release += "from tuner._cli.main import main; main()"
    subprocess.run([sys.executable, "-c", release, *study("lovelyday", "Write a poem")], env=environment(), check=True)
    assert "lovelyday" in everything_in_files()
    assert "cannot be resumed" in tune(*study("lovelyday", "Write a song"), code=2).stderr
    assert "stored result" in tune(*study("lovelyday", "Write a poem")).stdout
    assert "lovelyday" not in everything_in_files()
    assert "cannot be resumed" in tune(*study("lovelyday", "Write a song"), code=2).stderr
