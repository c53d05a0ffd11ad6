import pandas as pd
import pytest

from vae_eval.data.guides import guide_targets
from vae_eval.data.perturbations import read_perturbations

GENES = pd.Index(["A", "B", "C", "HLA-A", "NKX2-1", "NT5E", "CTRL", "A_B2", "B2", "KLF1"])


def read(labels, control=None, sep=None):
    found = read_perturbations(labels, GENES, "obs['p']", control, sep)
    return [found.targets[code] if code >= 0 else None for code in found.labels.codes]


@pytest.mark.parametrize(
    "control", ["ctrl", "Control", "non-targeting", "non_targeting", "NT", "NTC", "NegCtrl12", "CTRL"]
)
def test_customary_controls(control):
    assert read([control, "NT5E", None]) == [(), ("NT5E",), None]


@pytest.mark.parametrize(
    ("label", "targets"),
    [
        ("B+A", ("A", "B")),
        ("B + A", ("A", "B")),
        ("B_A", ("A", "B")),
        ("B|A", ("A", "B")),
        ("ctrl+A", ("A",)),
        ("A+NT", ("A",)),
        ("ctrl+ctrl", ()),
        ("HLA-A+NKX2-1", ("HLA-A", "NKX2-1")),
        ("NKX2-1_HLA-A", ("HLA-A", "NKX2-1")),
        ("KLF1_NegCtrl0__KLF1_NegCtrl0", ("KLF1",)),
        ("A_B2", ("A_B2",)),
        ("IFN_beta", ("IFN_beta",)),
        ("CD4+", ("CD4+",)),
    ],
)
def test_spellings(label, targets):
    assert read(["control", label, "C"])[1] == targets


@pytest.mark.parametrize("label", ["A_guide1", "A_B2_C"])
def test_ambiguous_labels_ask_for_a_separator(label):
    with pytest.raises(ValueError, match="ambiguous.*sep='_'"):
        read(["control", label])
    assert read(["control", label], sep="+")[1] == (label,)
    assert read(["control", label], sep="_")[1] == tuple(sorted(label.split("_")))


def test_names_that_hold_the_separator():
    labels = ["control", "drug_1", "drug_2", "drug_2_drug_1", "drug_1+drug_2", "1"]
    assert read(labels)[1:5] == [("drug_1",), ("drug_2",), ("drug_1", "drug_2"), ("drug_1", "drug_2")]


def test_a_given_control_wins():
    assert read(["NT", "CTRL", "CTRL+A"], control="NT") == [(), ("CTRL",), ("A", "CTRL")]
    assert read([0, 1, 2], control=0) == [(), ("1",), ("2",)]
    with pytest.raises(ValueError, match="CTRL is also a gene"):
        read(["NT", "CTRL", "A"])


def test_no_controls():
    with pytest.raises(ValueError, match="looks like a control"):
        read(["DMSO", "A"])
    with pytest.raises(KeyError, match="Did you mean 'DMSO'"):
        read(["DMSO", "A"], control="dmso")


@pytest.mark.parametrize("sep", [":", "-", ".", " ", " and "])
@pytest.mark.parametrize("single", ["{}", "{}{sep}ctrl"])
def test_a_double_under_a_doubtful_separator_is_not_taken_for_a_single(sep, single):
    labels = ["ctrl", single.format("X", sep=sep), single.format("Y", sep=sep), f"Y{sep}X"]
    with pytest.raises(ValueError, match=f"ambiguous.*sep={sep!r}"):
        read(labels)
    assert read(labels, sep=sep) == [(), ("X",), ("Y",), ("X", "Y")]
    assert read(labels, sep="+")[3] == (labels[3],)


def test_names_with_punctuation_stay_whole():
    labels = ["non-targeting", "HLA-A", "HLA", "A-1", "1", "anti-B", "positive control", "IFN-beta 6h"]
    assert read(labels)[1:] == [(label,) for label in labels[1:]]


@pytest.mark.parametrize(
    "form", ["{}g{}", "{}_sg{}", "{}-guide-{}", "sg{}_{}", "{}-{}", "{}.{}", "{}_gRNA{}", "{}_g{}"]
)
def test_guides_are_recognised(form):
    labels = [form.format(target, number) for target in ("KLF1", "Stat1", "HLA-A") for number in (1, 2)]
    assert list(guide_targets(labels, set(GENES)).values()) == ["KLF1", "KLF1", "Stat1", "Stat1", "HLA-A", "HLA-A"]


def test_gene_families_doses_and_numbered_drugs_are_no_guides():
    labels = [
        "ATG5",
        "ATG7",
        "Atg5",
        "Atg7",
        "Smg1",
        "Smg6",
        "NKX2-1",
        "NKX2-5",
        "G1",
        "G2",
        "IFN_10",
        "IFN_100",
        "drug1",
        "drug2",
    ]
    assert not guide_targets(labels, set(GENES))
