"""A log as people save it gives the numbers that were logged, or names the cause."""

import json
import math
import struct

import numpy as np
import pytest
from tensorboard.summary import Writer
from tensorboardX import FileWriter, SummaryWriter

from optax_clip._reporting._files import _tables
from optax_clip._reporting._files._columns import Flags
from optax_clip._reporting._files._logs import read_log

NAN = math.nan
STEPS, LOSSES, NORMS = [5, 10, 15], [2.5, 2.25, 2.0], [0.5, 0.75, 4.0]
ROWS = list(zip(STEPS, LOSSES, NORMS, strict=True))
RECORDS = [{"step": s, "loss": loss, "grad_norm": norm} for s, loss, norm in ROWS]


def table(header="step,loss,grad_norm", row="{},{},{}", end="\n"):
    return end.join([header, *(row.format(*x) for x in ROWS), ""])


def lines(*records):
    return "".join(f"{json.dumps(x)}\n" for x in records)


@pytest.fixture
def read(tmp_path):
    def read(content, name="log", **flags):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_log(path, Flags(**flags))

    return read


def assert_log(log, steps=STEPS, losses=LOSSES, norms=NORMS):
    """A loss of `None` is missing."""
    actual = None if log.losses is None else log.losses.tolist()
    np.testing.assert_equal(
        (log.steps.tolist(), actual, log.norms.tolist()), (steps, losses, norms)
    )


SUMMARY = {"step": 15, "train_loss": 9.0, "train_steps_per_second": 3.0}
FORMS = {
    "csv": table(),
    "tabs": table().replace(",", "\t"),
    "semicolons": table().replace(",", ";"),
    "excel": "\ufeff"
    + table(" Step ,LOSS,Grad Norm,", "{}.0,{},{:E},", "\r\n")
    + ",,,",
    "quotes and spaces": table('"iter", "loss", "gnorm"', '"{}", "{}", "{}"'),
    "blank lines": "\n \n" + table(end="\n\n"),
    "text with a line break": table("step,note,loss,norm", '{},"a,\nb",{},{}'),
    "header again": table().replace("\n10,", "\nstep,loss,grad_norm\n10,"),
    "newest first": "step,loss,norm\n15,2.0,4\n10,2.25,.75\n5,2.5,.5",
    "w&b history": table(
        ",_step,train/global_step,train/loss,eval/loss,train/grad_norm",
        "0,7,{},{},,{}",
    ),
    "w&b chart": table(
        '"Step","a - b - train/loss","a - b - train/loss__MIN","a - b - grad_norm",'
        '"a - b - grad_norm__MAX"',
        '"{}","{}","0","0.4","{}"',
    ),
    "mlflow chart": table(
        "Run,Run ID,metric,step,timestamp,value",
        "a,1f,loss,{0},17,{1}\na,1f,grad_norm,{0},17,{2}\na,1f,global_step,{0},17,9",
    ),
    "mlflow metric page": table(
        "run_id,key,value,step,timestamp", "1f,grad_norm,{2},{0},17\n1f,loss,{1},{0},17"
    ),
    "other columns": table("step,tag,value,loss,norm", "{},a,1,{},{}"),
    "lightning": table("grad_norm,step,train_loss", "{2},{0},\n,{0},{1}"),
    "maxtext": table(
        "step,learning/loss,learning/raw_grad_norm,learning/grad_norm", "{},{},{},1"
    ),
    "metrics": table(
        "step,loss,watch/norm,skip_bad_steps/norm,zclip/norm,watch/leaf_norm/a/norm",
        "{},{},{},1,1,1",
    ),
    "a clipper's metrics": table("step,loss,clip/norm,clip/clipped_norm", "{},{},{},1"),
    "json lines": lines(*RECORDS),
    "nested": lines(
        *({"step": s, "train": {"loss": x, "norm": n}} for s, x, n in ROWS)
    ),
    "twice, with evaluations": lines(
        *(
            x
            for row in RECORDS
            for x in (row | {"grad_norm": 9}, row, {"step": row["step"], "loss": 7})
        )
    ),
    "last line a summary": lines(*RECORDS, {"log_history": RECORDS, "grad_norm": 1}),
    "last line cut off": lines(*RECORDS) + '{"step": 20, "grad_norm": 0.',
    "ms-swift": lines(
        *(
            {"global_step/max_steps": f"{s}/90", "loss": x, "norm": n}
            for s, x, n in ROWS
        )
    ),
    "trainer state": json.dumps({"log_history": [*RECORDS, SUMMARY]}, indent=2),
    "trainer state in a line": json.dumps({"log_history": [*RECORDS, SUMMARY]}),
    "array": json.dumps(RECORDS),
    "rows under any key": json.dumps({"betas": [0.9], "history": RECORDS}),
    "lists": json.dumps(
        {"steps": STEPS, "losses": LOSSES, "grad_norms": NORMS, "epochs": [1]}
    ),
    "stray text": lines(*RECORDS, SUMMARY) + "Done: {a}\n\nBye",
    "stray text in the summary's line": lines(*RECORDS)
    + json.dumps(SUMMARY)
    + " done\n",
    "title": "Loss\nseed,42\n\n" + table(),
    "comments": '# step, loss and "norm\n' + table(end="\n# a, b\n"),
    "numpy's header": "# " + table(),
    "spreadsheet": "sep=;\n" + table().replace(",", ";").replace(".", ","),
    "quoted decimal commas": table(row='{},"{}","{}"').replace(".", ","),
    "no last line break": table().strip(),
    "cut in a row": table() + "20,1.5",
    "cut in quotes": table() + '"20","1.5","1',
    "cut in the step": table("loss,norm,step", "{1},{2},{0}") + "1.5,1.5,2",
    "cut in an exponent": table(row="{},{},{:e}") + "20,1.5,9.000000e-0",
    "ids of rows": table("id,step,loss,norm", "{0},{0},{1},{2}"),
    "a setting that changes": table("seed,step,loss,norm", "{0},{0},{1},{2}"),
    "lightning's layers": table(
        "step,loss,grad_2.0_norm/a.weight,grad_2.0_norm_total", "{},{},1,{}"
    ),
    "before and after": table(
        "step,loss,grad_norm,grad_norm_before_clip", "{},{},1,{}"
    ),
    "lightning's means": table(
        "step,loss,grad_2_norm_epoch,grad_2_norm_step", "{},{},1,{}"
    ),
    "levanter": table(
        "step,train/loss,grad/norm/total,params/norm/total", "{},{},{},1"
    ),
    "big_vision": table("step,training_loss,l2_grads,l2_params", "{},{},{},1"),
    "one network": table("step,actor/loss,actor/grad_norm,max_grad_norm", "{},{},{},1"),
    "rllib": table(
        "training_iteration,info/total_loss,info/grad_gnorm,info/vf_loss", "{},{},{},1"
    ),
    "torchtitan": table(
        "step,loss_metrics/global_avg_loss,grad_norm,loss_metrics/global_max_loss",
        "{},{},{},1",
    ),
    "nemo": table("step,reduced_train_loss,grad_norm,val_loss", "{},{},{},1"),
    "olmo": table(
        "step,train/CE loss,optim/total grad norm,train/Z loss,eval/CE loss",
        "{},{},{},1,1",
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_numbers(form, read):
    assert_log(read(FORMS[form]))


def test_the_notes_name_the_columns_and_offer_others(read):
    assert read(table("iter,Train/Loss,gnorm")).notes[:3] == [
        "The gradient norm is 'gnorm'.",
        "The loss is 'Train/Loss'.",
        "The step is 'iter'.",
    ]
    log = read(table("my_step,kl_loss,norm"))
    assert_log(log, [0, 1, 2], None)
    assert "--loss chooses among 'kl_loss'" in log.notes[1]
    assert "--step-column chooses among 'my_step'" in log.notes[2]


def test_flags_choose_the_columns(read):
    content = table("t,nll,G,grad_norm,loss", "{},{},{},1,1")
    assert_log(read(content, norm="g", loss="nll", step="t"))
    with pytest.raises(ValueError, match=r"no values in a column 'h'.*'grad_norm'"):
        read(content, norm="h")


@pytest.mark.parametrize(
    "content",
    [
        table("Step,a - loss,b - loss,a - norm,b - norm", "{},1,{},1,{}"),
        table(
            "run_id,key,step,value",
            "b,loss,{0},{1}\nb,norm,{0},{2}\na,norm,{0},1\na,loss,{0},1",
        ),
        table("run_id,step,loss,norm", "a,{0},nan,nan\nb,{0},{1},{2}"),
        table("id,step,loss,norm", "b,{},{},{}") + "a,20,1,1\na,25,1,1\n",
        table("run_id,step,loss,norm", "a,{0},,\nb,{0},{1},{2}"),
        table("model,step,loss,norm", "b,{0},{1},{2}\na,{0},1,1"),
        lines({"run": "b"}, *RECORDS, {"run": "a"}, *RECORDS[:2]),
        table("Step,a - norm,b - loss,b - norm", "{},1,{},{}") + "20,1,,\n25,1,,\n",
    ],
)
def test_several_runs_are_listed_and_a_flag_chooses(content, read):
    with pytest.raises(
        ValueError, match=r"2 runs: '[ab]', '[ab]'. Choose one with --run"
    ):
        read(content)
    assert_log(log := read(content, run="b"))
    assert log.end is None
    assert_log(
        read(content, norm="b - norm" if "grad" not in content else "b - grad_norm")
    )


def test_the_only_run_may_be_named(read):
    assert_log(read(table("run,step,loss,norm", "b,{},{},{}"), run="b"))
    assert_log(read(table("step,b - loss,b - norm"), run="b"))


@pytest.mark.parametrize("counter", ["step", "epoch"])
def test_of_several_launches_the_last_is_read_or_a_flag_chooses(counter, read):
    rows = [(i, norm) for norm, count in ((7, 4), (8, 2), (9, 3)) for i in range(count)]
    content = lines(*({counter: i, "norm": norm} for i, norm in rows))
    assert_log(log := read(content), [0, 1, 2], None, [9, 9, 9])
    assert "launch 3 of 3" in " ".join(log.notes)
    assert_log(read(content, run="1"), [0, 1, 2, 3], None, [7, 7, 7, 7])
    assert_log(read(content, run="2"), [0, 1], None, [8, 8])


def test_runs_that_take_turns_are_not_joined(read):
    content = table(row="{0},9,nan\n{0},{1},{2}\n{0},9,9")
    with pytest.raises(ValueError, match=r"up to 3 different norms.* --run n"):
        read(content)
    assert_log(read(content, run="2"))
    assert_log(read(table(row="\n".join(["{0},{1},{2}"] * 3))))


def test_a_loss_without_any_value_is_named(read):
    assert "No row has a value for 'loss'." in read(table(row="{0},,{2}")).notes[2]


def test_a_counter_that_starts_over_in_each_epoch_is_no_resume(read):
    """mmcv also writes a row of settings, and one for each evaluation."""
    rows = [{"env_info": "", "seed": 0}]
    for epoch in (1, 2, 3):
        rows += [{"epoch": epoch, "iter": i, "grad_norm": epoch} for i in (50, 100)]
        rows.append({"mode": "val", "epoch": epoch, "iter": 5000, "mAP": 0.5})
    log = read(lines(*rows))
    assert_log(log, [50, 100, 150, 200, 250, 300], None, [1, 1, 2, 2, 3, 3])
    assert log.end is None
    assert "(epoch - 1) * 100 is added" in log.notes[-1]


@pytest.mark.parametrize(
    ("steps", "kept"),
    [
        ([1, 3, 2, 4, 5], [0, 2, 1, 3, 4]),
        ([1, 2, 3, 4, 1, 5], [0, 1, 2, 3, 5]),
        ([0, 10, 20, 30, 3], [0, 1, 2, 3]),
        ([0, 10, 20, 30, 15, 25], [0, 1, 4, 5]),
    ],
)
def test_only_a_step_that_goes_back_and_on_is_a_resume(steps, kept, read):
    log = read(lines(*({"step": x, "norm": i} for i, x in enumerate(steps))))
    assert_log(log, [steps[i] for i in kept], None, kept)
    assert len(log.notes) > 3


def test_steps_that_were_sorted_as_text(read):
    log = read(lines(*({"step": x, "norm": x} for x in sorted(range(300), key=str))))
    assert_log(log, [*range(300)], None, [*range(300)])


def test_mlflows_database_has_no_infinity_or_nan(read):
    log = read("key,value,step,is_nan\nnorm,1.7976931348623157e+308,1,0\nnorm,0,2,1\n")
    assert_log(log, [1, 2], None, [math.inf, NAN])


NOISY = np.random.default_rng(0).lognormal(0, 0.2, 200)


@pytest.mark.parametrize(
    ("name", "norms", "is_clipped"),
    [
        ("norm", np.minimum(NOISY, 1.3), True),
        ("norm", NOISY * np.minimum(1, 0.5 / (NOISY + 1e-6)), True),
        ("clipped_grad_norm", NOISY, True),
        ("norm", NOISY, False),
        ("norm", np.resize([0.28, 0.3, 0.29, 0.3, 0.29], 200), False),
        ("norm", np.where(np.arange(200) % 20, NOISY, 50), False),
        ("norm", np.r_[NOISY, [2.0] * 300], False),
        ("norm", 0 * NOISY, False),
    ],
)
def test_norms_that_pile_up_at_their_maximum_were_clipped(
    name, norms, is_clipped, read
):
    assert read(lines(*({name: x} for x in norms))).is_clipped == is_clipped


def test_a_whole_last_line_needs_no_line_break(read):
    assert_log(read(table() + "20,1,nan"), [*STEPS, 20], [*LOSSES, 1], [*NORMS, NAN])


def test_an_empty_cell_is_missing_and_nan_is_not(read):
    log = read("step,loss,norm\n1,,1\n2,nan,2\n3,3,\n4,n/a,inf\n5,5,NaN\n6,6")
    assert_log(log, [1, 2, 4, 5], [None, NAN, None, 5], [1, 2, math.inf, NAN])


@pytest.mark.parametrize("counter", ["clip/nonfinite_steps", "skip/skipped_steps"])
def test_null_is_nan_only_where_a_count_of_bad_steps_rises(counter, read):
    rows = [(1, 1, 1, 0), (2, 2, None, 1), (3, None, 3, 1), (4, None, None, 2)]
    names = "step", "loss", "clip/norm", counter
    log = read(lines(*(dict(zip(names, x, strict=True)) for x in rows)))
    assert_log(log, [1, 2, 3, 4], [1, 2, None, NAN], [1, NAN, 3, NAN])


def test_a_log_that_outlasts_its_norms_says_so(read):
    nulls = [{"step": step, "loss": None, "grad_norm": None} for step in (20, 25)]
    log = read(lines(*RECORDS, *nulls))
    assert_log(log)
    assert "goes on to step 25, but has no norm after step 15" in log.notes[-1]
    assert log.end == 25
    assert read(lines(*RECORDS, nulls[0])).end is None


def test_a_resumed_run_replaces_all_that_came_after_its_checkpoint(read):
    first, second = [(s, 9) for s in (1, 2, 3, 4, 5)], [(s, 1) for s in (3, 4)]
    log = read(lines(*({"step": s, "norm": x} for s, x in first + second)))
    assert_log(log, [1, 2, 3, 4], None, [9, 9, 1, 1])
    assert "later rows replace 3 rows" in log.notes[-1]


def test_a_loss_at_other_steps_goes_with_the_next_norm(read):
    log = read("step,loss,norm\n1,3,\n2,2,\n3,,1\n4,,1\n5,1,\n6,,1")
    assert_log(log, [3, 4, 6], [2, None, 1], [1, 1, 1])


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "It is empty"),
        ("step,loss,norm\n", "No row has a value for 'norm'"),
        ("step,loss,g2\n1,1,1", "Choose one of 'step', 'loss', 'g2' with --norm"),
        (table("step,gnorm,grad_norm"), "Several .*: 'gnorm', 'grad_norm'"),
        (table("step,norm,norm"), "2 columns are named 'norm'"),
        ("Run 7\n\n" + table("t,y,g"), "no header with a usual name: 't', 'y', 'g'"),
        (table("step,a/grad_norm,b/grad_norm"), "Several .*: 'a/grad_norm', 'b/"),
        (table() + '20,1,"1\n25,1,1\n', "Line 6 does not fit .* end of data"),
        (lines(*RECORDS) + '{"step": 20, "norm": nan}', "Line 4 is not valid JSON"),
        ("step 1 | loss 2.5 | norm 0.5\n" * 999, "The forms that work are CSV"),
        ("[12:00] step: 1, loss: 2.5\n", "The forms that work are CSV"),
        ("{'loss': 2.5, 'grad_norm': 0.5}\n" * 2, "Line 1 is not valid JSON near"),
        ("step,loss,norm\n0,1,5,0,3", "Line 2 .* has 5 cells, and not 3"),
        ("step\tnorm\n\n0\t1,234", "In line 3, 'norm' is '1,234', which is no number"),
        ("step,loss,norm\n0,1,-1", "In line 2, 'norm' is '-1', which is negative"),
        ("step,loss,norm\n0.5,1,1", "'step' is '0.5', which is no whole number"),
        ("step,loss,norm\n,1,1\n2,1,1", "Line 2 has a norm, but no 'step'"),
        (lines({"step": 1, "norm": True}), "'norm' is True, which is no number"),
        (
            lines({"step": 1, "norm": [1, 2]}, {}),
            r"'norm' is \[1, 2\], which is no number",
        ),
        (lines(RECORDS[0]) + '{"st\n' + lines(*RECORDS), "Line 2 is not valid JSON"),
        (lines(RECORDS[0], [1]), "Line 2 is no JSON object"),
        ('{\n"log_history": [', "Line 2 is not valid JSON"),
        ('{\n"a": 1}', "Choose one of 'a' with --norm"),
        (table().encode("utf-16"), "not text in UTF-8"),
        (table(",".join(["step", *(f"\x1b{i}" for i in range(999))])), "992 more"),
    ],
    ids=lambda x: str(x)[:30],
)
def test_a_bad_log_gets_a_short_message_with_its_cause(content, cause, read):
    with pytest.raises(ValueError, match=cause) as error:
        read(content)
    assert len(str(error.value)) < 450
    assert str(error.value).isprintable()


def test_a_log_past_a_limit_is_refused_unread(tmp_path, read, monkeypatch):
    for name in ("log.csv", "events.out.tfevents.1"):
        with (tmp_path / name).open("wb") as file:
            file.truncate(2 * 10**9)
        with pytest.raises(ValueError, match=r"2.00 GB, and the limit is 1 GB"):
            read_log(tmp_path / name, Flags())
    monkeypatch.setattr(_tables, "MOST_ROWS", 2)
    for content in (table(), lines(*RECORDS * 2), json.dumps(RECORDS * 50)):
        with pytest.raises(ValueError, match=r"over 2 .*, which is the limit"):
            read(content)


def write_scalars(folder, rows=ROWS, suffix="", **options):
    with SummaryWriter(str(folder), filename_suffix=suffix, **options) as writer:
        for step, loss, norm in rows:
            writer.add_scalar("train/loss", loss, step)
            writer.add_scalar("train/grad_norm", norm, step)
            writer.add_scalar("eval/loss", 9, step)
            writer.add_scalar("grad-norm vs samples", norm, 512 * step)
            writer.add_histogram("norm", np.arange(3), step)


def write_tensors(folder):
    writer = Writer(str(folder))
    for step, loss, norm in ROWS:
        writer.add_scalar("train/loss", loss, step)
        writer.add_scalar("train/grad_norm", norm, step)
    writer.close()


def write_packed_tensors(folder):
    """TensorFlow 2 packs a tensor's numbers into bytes."""
    writer = FileWriter(str(folder))
    for step, loss, norm in ROWS:
        values = [
            {"tag": tag, "tensor": {"dtype": dtype, "tensor_content": x.tobytes()}}
            for tag, dtype, x in [
                ("loss", "DT_FLOAT", np.float32(loss)),
                ("grad_norm", "DT_DOUBLE", np.float64(norm)),
            ]
        ]
        writer.add_summary({"value": values}, step)
    writer.close()


@pytest.mark.parametrize("write", [write_scalars, write_tensors, write_packed_tensors])
def test_tensorboard_files_in_both_forms(write, tmp_path):
    write(tmp_path)
    (file,) = tmp_path.iterdir()
    assert_log(read_log(tmp_path, Flags()))
    assert_log(log := read_log(file, Flags()))
    assert (log.end, log.notes[3:]) == (None, [])


@pytest.mark.parametrize("purge_step", [None, 6])
@pytest.mark.parametrize("lost", [(10, 15, 20), (11, 17, 23)])
def test_a_later_event_file_wins(lost, purge_step, tmp_path):
    write_scalars(tmp_path, [ROWS[0], *((step, 9, 9) for step in lost)], ".1")
    write_scalars(tmp_path, ROWS[1:], ".2", purge_step=purge_step)
    assert_log(read_log(tmp_path, Flags()))


def test_an_event_file_may_be_cut_off_but_not_damaged(tmp_path, read):
    write_scalars(tmp_path / "run", [*ROWS, (20, 1, 123.0)])
    (file,) = (tmp_path / "run").iterdir()
    content, last_norm = file.read_bytes(), struct.pack("<f", 123)
    assert_log(read(content[: content.index(last_norm)], file.name))
    with pytest.raises(ValueError, match="is damaged from byte"):
        read(content.replace(last_norm, struct.pack("<f", 1)), file.name)
