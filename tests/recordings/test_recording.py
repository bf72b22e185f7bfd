"""What `record` captures, and what it leaves alone."""

import copy
import threading
import warnings

import pytest
import torch
from torch import nn

import closecall
from tests.recordings.programs import mlp, one_pass


def test_the_program_gets_the_bits_and_the_draws_that_it_gets_unrecorded(tmp_path):
    def program():
        torch.manual_seed(0)
        model = nn.Sequential(mlp(activation=nn.ReLU), nn.Dropout(), nn.BatchNorm1d(4)).bfloat16()
        optimizer, read = torch.optim.AdamW(model.parameters()), []
        for _ in range(2):
            output = model(torch.randn(64, 16).bfloat16())
            loss = output.square().mean() / output.abs().max().item()
            loss.backward()
            optimizer.step()
            read += [loss.item(), output.argmax(1).tolist(), (output * 9).round().tolist()]
        return read, model.state_dict(), torch.get_rng_state()

    plain = program()
    with closecall.record(tmp_path / "run.closecall"):
        recorded = program()
    assert recorded[0] == plain[0]
    torch.testing.assert_close(recorded[1:], plain[1:], rtol=0, atol=0)


def test_no_hook_or_filter_stays_behind(tmp_path):
    model, filters = mlp(), list(warnings.filters)
    with pytest.raises(KeyError), closecall.record(tmp_path / "run.closecall"):
        {}[model(torch.randn(2, 16)).shape]
    assert not nn.modules.module._global_forward_hooks
    assert not nn.modules.module._global_forward_pre_hooks
    assert not any(weight._post_accumulate_grad_hooks for weight in model.parameters())
    assert warnings.filters == filters


def built_inside(path, eps):
    with closecall.record(path) as run:
        run.keep(y=mlp(eps)(torch.randn(8, 16)))


def nothing_kept(path, eps):
    model = mlp(eps)
    with closecall.record(path), torch.inference_mode():
        model(torch.randn(8, 16))


def never_called(path, eps):
    model, x = mlp(eps), torch.randn(8, 16)
    with closecall.record(path) as run:
        run.keep(y=model.forward(x))


def lazy(path, eps):
    one_pass(path, nn.Sequential(nn.LazyLinear(8), nn.LayerNorm(8, eps=eps)))


def under_vmap(path, eps):
    model, x = mlp(eps), torch.randn(8, 16)
    with closecall.record(path) as run:
        run.keep(y=torch.vmap(torch.func.grad(lambda row: model(row).sum()))(x))


@pytest.mark.parametrize("program", [built_inside, nothing_kept, never_called, lazy, under_vmap])
def test_modules_are_found_however_they_are_used(both, program):
    assert both(program, 1e-5, 1e-5).verdict == "identical"
    report = both(program, 1e-5, 1e-6)
    assert (report.verdict, report.culprit.module) == ("different", "1"), report


def test_weights_made_inside_have_their_names(both):
    def program(path, change):
        with closecall.record(path) as run:
            model = copy.deepcopy(mlp())
            nn.init.constant_(model[3].bias, change)
            run.keep(y=model(torch.randn(8, 16)))

    culprit = both(program, 0.0, 0.5).culprit
    assert (culprit.phase, culprit.tensor) == ("state", "3.bias")


def test_keywords_are_inputs_too(both):
    def program(path, seed):
        model = nn.Linear(4, 4)
        with closecall.record(path):
            model(input=torch.rand(3, 4, generator=torch.Generator().manual_seed(seed)))

    assert both(program, 0, 1).culprit.tensor == "kwargs.input"


def test_a_kept_tensor_is_read_when_it_is_kept(both):
    def program(path, later):
        x = torch.randn(32)
        with closecall.record(path) as run:
            y = x.exp()
            run.keep(y=y)
            y += later

    assert both(program, 0, 1).verdict == "identical"


def test_gradients_that_are_cleared_at_the_end_are_compared(both):
    def program(path, detach):
        model, x = mlp(), torch.randn(8, 16)
        with closecall.record(path) as run:
            hidden = model[0](x)
            loss = model[3](hidden.detach() if detach else hidden).square().mean()
            loss.backward()
            model.zero_grad()
            run.keep(loss=loss)

    report = both(program, False, True)
    assert (report.verdict, report.culprit.phase) == ("different", "backward")
    assert "zero or missing in the candidate only" in str(report)


def test_nests_numbers_text_and_odd_dtypes_can_be_kept(both):
    def program(path, word):
        x = torch.randn(300)
        with closecall.record(path) as run:
            spectrum = torch.fft.fft(x)
            run.keep(nest={"a": [spectrum.conj(), x[:0] * 2, x > 0]}, word=word, size=3)
            run.keep(narrow=x.to(torch.float8_e4m3fn), number=x.sum().item(), array=x.exp().numpy())

    assert both(program, "cat", "cat").verdict == "identical"
    assert both(program, "cat", "cot").verdict == "different"


def test_an_exception_leaves_the_earlier_file(tmp_path):
    path, model = tmp_path / "run.closecall", mlp()
    one_pass(path, model)
    before = path.read_bytes()
    with pytest.raises(RuntimeError, match="shapes"), closecall.record(path):
        model(model(torch.randn(2, 16)))
    assert path.read_bytes() == before


def test_a_clean_exit_inside_the_block_writes_the_file(tmp_path):
    path, model = tmp_path / "run.closecall", mlp()
    with pytest.raises(SystemExit), closecall.record(path):
        raise SystemExit(0 * len(model(torch.randn(2, 16))))
    assert closecall.compare_recordings(path, path).verdict == "identical"


@pytest.mark.parametrize("keeps", [False, True])
def test_a_block_that_computes_nothing_is_an_error(tmp_path, keeps):
    path, earlier = tmp_path / "run.closecall", mlp()(torch.randn(2, 16))
    with (
        pytest.raises(closecall.Error, match="Nothing was recorded"),
        closecall.record(path) as run,
    ):
        keeps and run.keep(y=earlier)
    assert not path.exists()


def test_misuse_is_named(tmp_path):
    with pytest.raises(closecall.Error, match="folder that exists"):
        closecall.record(tmp_path / "absent" / "run.closecall")
    with pytest.raises(closecall.Error, match="no ordinary file"):
        closecall.record(tmp_path)
    with closecall.record(tmp_path / "outer.closecall") as run:
        with pytest.raises(closecall.Error, match="one recording at a time"):
            closecall.record(tmp_path / "inner.closecall").__enter__()
        with pytest.raises(closecall.Error, match="no tensors"):
            run.keep(y=None)
        run.keep(y=torch.randn(3).exp())
    with pytest.raises(closecall.Error, match="inside `with"):
        run.keep(y=torch.ones(1))


def one_percent_off(graph, inputs):
    return lambda *args: [output * 1.01 for output in graph(*args)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "verdict"), [("aot_eager", "identical"), (one_percent_off, "different")]
)
def test_compiled_code_is_checked_against_its_source(both, backend, verdict):
    def program(path, compiled):
        model = nn.Sequential(mlp(), nn.BatchNorm1d(4), nn.Dropout(0.1))
        optimizer = torch.optim.AdamW(model.parameters())
        batches, call = torch.randn(2, 24, 16), torch.compile(model, backend=backend)
        with closecall.record(path) as run:
            for batch in batches:
                loss = (call if compiled else model)(batch).square().mean()
                loss.backward()
                optimizer.step()
                run.keep(loss=loss)

    report = both(program, False, True)
    assert report.verdict == verdict, report
    assert "compiled code" in " ".join(str(report).split())


@pytest.mark.slow
def test_a_compiler_that_never_ran_does_not_pass(both):
    def broken(graph, inputs):
        raise RuntimeError("no compiler")

    def program(path, function):
        x = torch.randn(32)
        with closecall.record(path) as run, torch._dynamo.config.patch(suppress_errors=True):
            run.keep(y=function(x))

    report = both(program, torch.sin, torch.compile(lambda x: x.sin(), backend=broken))
    assert report.verdict == "inconclusive"
    assert "torch.compile" in report.cause


def test_a_model_on_another_thread_is_not_vouched_for(both):
    def program(path, factor):
        model, x, made = mlp(), torch.randn(8, 16), []
        with closecall.record(path) as run:
            thread = threading.Thread(target=lambda: made.append(model(x) * factor))
            thread.start()
            thread.join()
            run.keep(y=made[0] + 1)

    report = both(program, 1, 1 + 2e-7)
    assert report.verdict == "inconclusive"
    assert "another thread" in str(report)
