"""Finding a checkpoint's file and the weights within it, and giving them to a model.

Trainers wrap the same weights in many ways: under "state_dict", "model" or "net", behind prefixes
such as "module.", and with an EMA in a key, a callback or a second file. So no wrapper is known
here by its name. A state dict is wherever the names of the model's weights are.
"""

import collections
import contextlib
import dataclasses
import itertools
import os
import re
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from imr_fast.checkpoints.safe_pickle import TensorFile, sections_in
from imr_fast.core.model import Provenance, provenance_of, set_provenance
from imr_fast.core.torch_compat import COMPILED_CHILD
from imr_fast.errors import InputError, naming
from imr_fast.files import download, list_beside, path_of

# From a name, a folder or an address to a checkpoint's file, and to the files beside it

Source = str | os.PathLike[str]

BUNDLED = {path.stem: path for path in sorted(Path(__file__).parent.glob("bundled/*.safetensors"))}
HUB = "hf://"
IN_OUR_RUN = ("best.safetensors", "last.safetensors")

_SUFFIX = re.compile(r"\.(pth|pt|ckpt|bin|safetensors)(\.tar|\.ema)?$")
# TRM and HRM save theirs with no suffix.
_BARE_NAME = re.compile(r"(ema.)?(checkpoint|step_\d+)(.ema)?", re.IGNORECASE)
_USUAL_STEMS = ("model_best", "best", "last", "model", "pytorch_model")  # by preference

# How trainers mark an average, and the raw weights that they keep beside one.
_MARKS = re.compile(
    r"\b(?:(?P<raw>raw|online|backup|collected|original|non? ema|current model)"
    r"|(?P<averaged>ema|emamodel|shadow|swa|polyak|averaged|(moving|model) (average|avg)"
    r"|(average|avg) (model|state|weights|params)))\b"
)
# Words that do not tell one checkpoint of a folder from another.
_PLAIN_WORDS = {"model", "step", "checkpoint", "ckpt", "weights", "state", "dict", "pytorch"}


def locate(source: Source) -> Path:
    """Return the file behind a path, a run's folder, hf://owner/repo/file or a bundled name."""
    name = source.removesuffix(":") if isinstance(source, str) else ""
    if name in BUNDLED:
        if Path(source).is_file() or any(Path(source, each).is_file() for each in IN_OUR_RUN):
            raise InputError(
                f"{source}: is both a bundled model and a path here; write ./{name} for the path, "
                f"or {name}: for the bundled model"
            )
        return BUNDLED[name]
    if str(source).startswith(HUB):
        return download(str(source))
    path = path_of(source)
    if path.is_dir():
        return _in_folder(path)
    if not path.is_file():
        raise InputError(f"{path}: no such checkpoint (bundled: {', '.join(BUNDLED)})")
    return path


def _in_folder(folder: Path) -> Path:
    """Return our best, else another trainer's latest step, its best or last, or the only one."""
    for name in IN_OUR_RUN:
        if (folder / name).is_file():
            return folder / name
    files = sorted([*folder.glob("*"), *folder.glob("checkpoints/*")])
    files = [path for path in files if path.is_file() and _may_be_checkpoint(path.name)]
    names = [path.name for path in files]
    files = [f for f in files if not (is_averaged(f.name) and partner_of(f.name, names))]
    steps = [path for path in files if re.fullmatch(r"step_\d+", _stem(path.name))]
    if steps:
        return max(steps, key=lambda path: int(words(path.name)[1]))
    for stem in _USUAL_STEMS:
        named = [path for path in files if _stem(path.name) == stem]
        if named:
            files = named
            break
    if len(files) > 1:
        listed = ", ".join(path.name for path in files[:5])
        raise InputError(f"{folder}: holds several checkpoints ({listed}); name one")
    if not files:
        raise InputError(
            f"{folder}: is a folder with no best.safetensors or last.safetensors, no step_N, "
            "and no other checkpoint"
        )
    return files[0]


def beside(source: Source, path: Path, name: str) -> Path | None:
    """Return the file of that name in the run whose checkpoint lies at `path`, if there is one."""
    if str(source).startswith(HUB):
        with contextlib.suppress(InputError):  # the Hub has no such file
            download(f"{str(source).rpartition('/')[0]}/{name}")
    folders = path.absolute().parents[: 2 if path.parent.name == "checkpoints" else 1]
    return next((folder / name for folder in folders if (folder / name).is_file()), None)


def checkpoints_beside(source: Source, path: Path) -> list[str]:
    """Return the names of the checkpoints beside `path`, and of its namesake in an EMA's folder."""
    names = {each.name for each in path.parent.glob("*") if each.is_file()}
    if str(source).startswith(HUB):
        with contextlib.suppress(InputError):  # offline, only what was fetched before is known
            names |= set(list_beside(str(source)))
    namesakes = (f"ema/{path.name}", f"../{path.absolute().parent.name}_ema/{path.name}")
    found = sorted({path.name, *filter(_may_be_checkpoint, names)})
    return found + [name for name in namesakes if (path.parent / name).is_file()]


def partner_of(name: str, names: list[str]) -> str | None:
    """Return the other file of a pair, such as step_10 and step_10_ema, or ema.pt and model.pt."""
    for other in names:
        if is_averaged(other) == is_averaged(name):
            continue
        averaged = name if is_averaged(name) else other
        is_the_only_pair = len(names) == 2 and not _telling(averaged)  # last.ckpt and ema.pt
        if is_the_only_pair or _telling(other) == _telling(name):
            return other
    return None


def _telling(name: str) -> list[str]:
    """Return the words that say which checkpoint a file is, so neither "ema" nor its decay."""
    stem = re.sub(r"\b0\.9\d*", "", _stem(Path(name).name).replace("_", " "))
    return [word for word in words(stem) if word not in _PLAIN_WORDS and not mark_of(word)]


def _may_be_checkpoint(name: str) -> bool:
    return bool(_SUFFIX.search(name) or _BARE_NAME.fullmatch(name))


def _stem(name: str) -> str:
    return _SUFFIX.sub("", name)


def words(label: str) -> list[str]:
    """Split at punctuation and capitals: "EMACallback/state_2" is ema, callback, state and 2."""
    return [word.lower() for word in re.findall(r"EMA|[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+", label)]


def mark_of(label: str) -> str | None:
    """Return "averaged" or "raw" if a file's name or a key says so. Its last mark decides."""
    marks = [match.lastgroup for match in _MARKS.finditer(" ".join(words(label)))]
    return marks[-1] if marks else None


def is_averaged(label: str) -> bool:
    """Tell whether a file's name or a key says that it holds averaged weights."""
    return mark_of(label) == "averaged"


# The weights within another program's file

M = TypeVar("M", bound=nn.Module)
Tensors = dict[str, Tensor]

_OPTIMIZER = re.compile(r"\b(optim|optimi[sz]ers?|grads?|exp avg)\b")
_USUAL_WORDS = {"model", "state", "dict", "net", "network", "module", "inner", "weights"}


@dataclasses.dataclass
class StateDict:
    """Tensors that share a dictionary and a prefix in a file, under their names without it."""

    label: str  # where it lies, as in "callbacks/EMACallback/shadow" or "state_dict/ema_model"
    file: TensorFile
    tensors: dict[Any, Tensor]


class ForeignCheckpoint:
    """A checkpoint that imr_fast did not write, with what the caller asked of it.

    Attributes:
        content: What the file holds; see `TensorFile`.
        overrides: The caller's settings, under our names or upstream's.
        provenance: What reading it has found out or guessed so far.
    """

    def __init__(
        self, source: Source, path: Path, *, ema: bool, overrides: Mapping[str, Any]
    ) -> None:
        self.overrides = overrides
        self.provenance = Provenance()
        self._source = source
        self._path = path
        self._wants_ema = ema
        self._files = {"": TensorFile(path)}  # by the label that their state dicts begin with

        names = checkpoints_beside(source, path)
        partner = partner_of(path.name, names)
        if partner and is_averaged(path.name):  # an EMA holds no buffers
            self._files = {"": self._open(partner), path.name: self._files[""]}
            self._wants_ema = True
        elif partner and ema:
            self._files[partner] = self._open(partner)
        self._unpaired = [n for n in names if is_averaged(n) and not partner_of(n, names)]
        self.content = self._files[""].content

    def _open(self, name: str) -> TensorFile:
        with naming(f"{name}, which lies beside it"):
            return TensorFile(self.beside(name) or self._path.parent / name)

    def beside(self, name: str) -> Path | None:
        """Return the run's file of that name, if there is one."""
        return beside(self._source, self._path, name)

    def assume(self, sentence: str) -> None:
        """Warn of a guess, and keep it for the model's provenance."""
        warnings.warn(sentence, stacklevel=2)
        self.note(assumptions=(*self.provenance.assumptions, sentence))

    def note(self, **facts: Any) -> None:
        """Set fields of the model's provenance."""
        self.provenance = dataclasses.replace(self.provenance, **facts)

    def weights(
        self,
        names: Collection[str],
        buffers: Collection[str] = (),
        tidy: Callable[[Tensors], Tensors] = dict,
    ) -> Tensors | None:
        """Return the model's weights, with the EMA laid over them if it is wanted.

        Args:
            names: Weights by which the model is recognised. Without any, the result is None.
            buffers: The weights that an EMA need not hold.
            tidy: Renames, adds or drops the entries of each state dict that is found.
        """
        found, others = self._state_dicts(names)
        if not found:
            return None
        for state in found:
            state.tensors = tidy(state.tensors)
        model = self._choose_model(found)
        overlay = None
        if not self._wants_ema:
            overlay = self._raw_copy(model, found)
        elif not is_averaged(model.label):
            trained = [name for name in model.tensors if name not in buffers]
            overlay = self._choose_ema(found, trained) or self._other_ema(model, others, trained)
        weights = {}
        for name in model.tensors:
            state = overlay if overlay and name in overlay.tensors else model
            weights[name] = state.file.take(state.tensors[name])
        return weights

    def _state_dicts(self, names: Collection[str]) -> tuple[list[StateDict], list[StateDict]]:
        """Return the state dicts that have the model's names, and the averaged ones that do not."""
        found = []
        others = []
        for file, label, section in self._sections():
            groups, rest = _split_by_prefix(section, names)
            for prefix, entries in groups.items():
                where = f"{label}/{prefix}".strip("/.")
                found.append(StateDict(where, file, _only_tensors(entries, where)))
            averaged = {}
            for key, tensor in rest.items():
                if isinstance(key, str) and not (tensor.dim() and tensor.is_floating_point()):
                    continue  # a counter or a rate
                if is_averaged(f"{label}/{key}"):
                    averaged[key] = tensor
                elif groups:
                    self._leave_out(str(key), groups)
            if any(tensor.dim() for tensor in averaged.values()):
                where = label if is_averaged(label) else next(iter(averaged))
                others.append(StateDict(where, file, averaged))
        return found, others

    def _sections(self) -> Iterator[tuple[TensorFile, str, dict[Any, Any]]]:
        """Yield each dictionary that may hold weights, with its file and its label."""
        for root, file in self._files.items():
            for label, section in sections_in(file.content, root):
                # mmengine swaps the two before it saves them.
                if label == "ema_state_dict" and "message_hub" in file.content:
                    yield file, f"{label} (raw)", section
                elif is_averaged(label) or not _OPTIMIZER.search(" ".join(words(label))):
                    yield file, label, section

    def _leave_out(self, key: str, prefixes: Collection[str]) -> None:
        """A loss may have weights beside the model. One within its wrapper is a fork's own."""
        if any(prefix.split(".")[0] == key.split(".")[0] for prefix in prefixes):
            raise InputError(f"weight {key} does not belong to this architecture")
        self.assume(f"{key} lies outside the model's own weights, and is left out")

    def _choose_model(self, found: list[StateDict]) -> StateDict:
        """Return the trainer's main state dict: one with no mark, or else one marked as raw."""
        models = _marked(found, None) or _marked(found, "raw")
        if not models:
            if not self._wants_ema:
                self.assume(f"the file holds only averaged weights, so {found[0].label!r} is read")
            return found[0]
        if len(models) == 1:
            return models[0]
        usual = [state for state in models if _USUAL_WORDS.issuperset(words(state.label))]
        labels = ", ".join(repr(state.label) for state in models)
        if len(usual) != 1:
            raise InputError(f"holds several models ({labels}); save the one you want on its own")
        self.assume(f"of the file's several models ({labels}), {usual[0].label!r} is read")
        return usual[0]

    def _raw_copy(self, model: StateDict, found: list[StateDict]) -> StateDict | None:
        """Return the raw weights, if the trainer had put the average in the model's place."""
        copies = _marked(found, "raw")
        if not copies or copies[0] is model:
            return None
        for average in _marked(found, "averaged"):
            shared = average.tensors.keys() & model.tensors.keys()
            if not all(torch.equal(average.tensors[name], model.tensors[name]) for name in shared):
                return None  # the copy is left over from a validation
        self.assume(f"taking {copies[0].label!r} as the raw weights, and not {model.label!r}")
        return copies[0]

    def _choose_ema(self, found: list[StateDict], trained: list[str]) -> StateDict | None:
        averaged = _marked(found, "averaged")
        if not averaged:
            return None
        chosen = averaged[0]
        missing = sorted(trained - chosen.tensors.keys())
        if missing:
            raise InputError(
                f"weight {missing[0]} is missing from {chosen.label!r}; ema=False, or --no-ema, "
                "takes the raw weights"
            )
        if chosen.file is not self._files[""]:
            self.assume(f"taking the averaged weights in {chosen.label!r}, beside the checkpoint")
        elif len(averaged) > 1:
            self.assume(f"of the file's several averages, {chosen.label!r} is read")
        return chosen

    def _other_ema(
        self, model: StateDict, others: list[StateDict], trained: list[str]
    ) -> StateDict | None:
        """Match an EMA without the model's names by its order, or say that it is not used."""
        for state, names in itertools.product(others, (trained, list(model.tensors))):
            if _is_in_order(state.tensors, {name: model.tensors[name] for name in names}):
                self.assume(f"taking the list {state.label!r} as the averaged weights, in order")
                state.tensors = dict(zip(names, state.tensors.values(), strict=True))
                return state
        unused = [*(state.label for state in others), *self._unpaired]
        if unused and not is_averaged(self._path.name):
            self.assume(
                f"the averaged weights in {unused[0]!r} cannot be used, since nothing matches them "
                "to these weights; the raw ones are read"
            )
        return None


def _marked(states: list[StateDict], mark: str | None) -> list[StateDict]:
    return [state for state in states if mark_of(state.label) == mark]


def _is_in_order(listed: dict[Any, Tensor], weights: Tensors) -> bool:
    """Tell whether each entry has its weight's shape, and ends in its number or undotted name."""
    if [t.shape for t in listed.values()] != [t.shape for t in weights.values()]:
        return False
    return all(
        str(key).endswith((str(place), name.replace(".", ""), name.replace(".", "_")))
        for place, (key, name) in enumerate(zip(listed, weights, strict=True))
    )


def _uncompiled(name: str) -> str:
    """Drop the mark that torch.compile's wrapper leaves in a weight's name."""
    return name.replace(f"{COMPILED_CHILD}.", "")


def _split_by_prefix(
    section: dict[Any, Any], names: Collection[str]
) -> tuple[dict[str, dict[str, Any]], dict[Any, Tensor]]:
    """Group a dictionary's entries by the prefixes under which it has `names`.

    Returns:
        For each prefix its entries, named without it; and the tensors that belong to none.
    """
    entries = {_uncompiled(k) if isinstance(k, str) else k: v for k, v in section.items()}
    counts: collections.Counter[str] = collections.Counter()
    for key, value in entries.items():
        if isinstance(key, str) and isinstance(value, Tensor):
            starts = [0, *(dot.end() for dot in re.finditer(r"\.", key))]
            counts.update([key[:start] for start in starts if key[start:] in names][:1])
    # A prefix with few of the names is a part of the model that happens to be named like it.
    most = max(counts.values(), default=0)
    prefixes = [p for p in counts if 2 * counts[p] > most or is_averaged(p)]
    groups: dict[str, dict[str, Any]] = {prefix: {} for prefix in prefixes}
    rest = {}
    for key, value in entries.items():
        prefix = max((p for p in prefixes if str(key).startswith(p)), key=len, default=None)
        name = str(key).removeprefix(prefix or "")
        if prefix is not None and (name in names or not is_averaged(name)):
            groups[prefix][name] = value
        elif isinstance(value, Tensor):
            rest[key] = value
    return groups, rest


def _only_tensors(entries: dict[str, Any], where: str) -> Tensors:
    """Leave out a trainer's own entries, such as "epoch". A weight's name has a dot."""
    for name, value in entries.items():
        if "." in name and not isinstance(value, Tensor):
            raise InputError(f"entry {name!r} of {where or 'the file'!r} is not a tensor")
    return {name: value for name, value in entries.items() if isinstance(value, Tensor)}


def weights_for(model: nn.Module, file: ForeignCheckpoint) -> Tensors:
    """Return the file's weights that are named as the model's own."""
    wanted = {_uncompiled(name): t for name, t in model.state_dict(keep_vars=True).items()}
    trained = {_uncompiled(name) for name, w in model.named_parameters() if w.requires_grad}

    def with_tied_names(tensors: Tensors) -> Tensors:
        """An EMA or a safetensors file holds a tied weight under only one of its names."""
        by_weight = {id(wanted[name]): t for name, t in tensors.items() if name in wanted}
        tied = {name: by_weight[id(t)] for name, t in wanted.items() if id(t) in by_weight}
        return tied | tensors

    weights = file.weights(wanted.keys(), wanted.keys() - trained, with_tied_names)
    if weights is None:
        example = next(iter(wanted), None)
        raise InputError(f"holds none of the model's weights, which are named like {example}")
    return weights


# Giving weights to a model, strictly


def shape_of(tensors: Mapping[str, Tensor], key: str, axes: int) -> torch.Size:
    """Return the shape of a weight that must be there, with that many axes."""
    if key not in tensors:
        raise InputError(f"weight {key} is missing")
    if tensors[key].dim() != axes:
        raise InputError(
            f"weight {key} has shape {tuple(tensors[key].shape)}; expected {axes} axes"
        )
    return tensors[key].shape


def assume(model: nn.Module, guess: str) -> None:
    """Warn of a guess, and keep it in the model's provenance."""
    warnings.warn(guess, stacklevel=3)
    known = provenance_of(model)
    set_provenance(model, dataclasses.replace(known, assumptions=(*known.assumptions, guess)))


def fill(model: nn.Module, tensors: Mapping[str, Tensor], kept: Collection[str] = ()) -> None:
    """Copy the weights into a model. If they do not fit, it stays as it was.

    Args:
        kept: The model's weights that `tensors` need not hold, and that then keep their values.
    """
    tensors = {_uncompiled(key): tensor for key, tensor in tensors.items()}
    wanted = model.state_dict(keep_vars=True)
    wanted = {n: t for n, t in wanted.items() if n not in kept or _uncompiled(n) in tensors}
    names = _matched(wanted, tensors, _uncompiled)
    first_keys: dict[int, str] = {}
    for key, name in names.items():
        first = first_keys.setdefault(id(wanted[name]), key)
        if first != key and not torch.equal(tensors[first], tensors[key]):
            raise InputError(f"the model ties {key} to {first}, but in the file they differ")
    model.load_state_dict({name: tensors[key] for key, name in names.items()}, strict=False)


def assemble(
    build: Callable[[], M], tensors: Mapping[str, Tensor], rename: Callable[[str], str] = str
) -> M:
    """Build a model that takes over `tensors` as its weights, without copying them.

    Args:
        rename: Gives the key in `tensors` for each of the model's names.
    """
    with torch.device("meta"):  # the file's sizes take no memory until its weights bear them out
        model = build()
    weights = {}
    for key, name in _matched(model.state_dict(), tensors, rename).items():
        tensor = tensors[key]
        if not tensor.is_floating_point():
            raise InputError(f"weight {key} holds {tensor.dtype}, not floating-point numbers")
        weight = tensor if tensor.dtype == torch.float64 else tensor.float()
        # A NaN reaches both extremes, and isfinite() of all of it would take as much memory again.
        if not all(extreme.isfinite() for extreme in weight.aminmax()):
            raise InputError(f"weight {key} holds non-finite values")
        weights[name] = weight.contiguous()
    model.load_state_dict(weights, assign=True)
    return model


def _matched(
    wanted: Mapping[str, Tensor], tensors: Mapping[str, Tensor], rename: Callable[[str], str]
) -> dict[str, str]:
    """Return the model's name for each of the file's, if both have the same weights and shapes."""
    names = {rename(name): name for name in wanted}
    missing = sorted(names.keys() - tensors.keys())
    if missing:
        raise InputError(f"weight {missing[0]} is missing")
    extra = sorted(tensors.keys() - names.keys())
    if extra:
        raise InputError(f"weight {extra[0]} does not belong to this architecture")
    for key, name in names.items():
        if not nn.parameter.is_lazy(wanted[name]) and tensors[key].shape != wanted[name].shape:
            raise InputError(
                f"weight {key} has shape {tuple(tensors[key].shape)}; "
                f"expected {tuple(wanted[name].shape)}"
            )
    return names
