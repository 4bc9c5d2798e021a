"""Each kind of shape file gives the same shapes however it was saved, or says what is wrong."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from genai_ops.bench import shapes
from genai_ops.cli import main

EXPECTED = ["48x3072x1024", "1x7168x16384"]
FILES = {
    "aiter": "M,N,K,B\n48, 3072, 1024,1\n1,7168,16384 ,16\n",
    "cutlass": "Operation,gemm_kind,m,n,k,batch_count\n"
    "gemm,universal,48,3072,1024,1\ngemm,universal,1,7168,16384,16\n",
    "hipblaslt results": "transA,transB,batch_count,m,n,k\n"
    "T,N,1,3072,48,1024\nT,N,16,7168,1,16384\n",
    "tunable op": "Validator,PT_VERSION,2.9.0\n"
    "GemmTunableOp_BFloat16_TN,tn_3072_48_1024_ld_1024_1024_3072,Default,0.01\n"
    "GemmStridedBatchedTunableOp_float_NN,nn_7168_1_16384_B_16_ld_1_1_1,Gemm_Hipblaslt_7,0.2\n",
    "hipblaslt log": "starting\n"
    "   7 hipblaslt-bench --api_method c -m 3072 -n 48 -k 1024 --lda 1024\n"
    "./hipblaslt-bench --sizem 7168 --sizen=1 \\\n  -k 16384 --batch_count 16\n",
    "hipblaslt yaml": "- { function: matmul, M: 3072, N: 48, K: 1024, lda: 1024 }\n"
    "- function: matmul\n  M: 7168\n  N: [1]\n  K: 16384\n  batch_count: 16\n",
    "list": "48x3072x1024\n1 × 7,168 X 16384  # decoding\n",
}
TABLES = list(FILES)[:4]


def listed(path):
    return [str(entry.shape) for entry in shapes.resolve(str(path), [1])]


@pytest.fixture
def saved(tmp_path):
    def save(text, encoding="utf-8"):
        (tmp_path / "shapes").write_bytes(
            text if isinstance(text, bytes) else text.encode(encoding)
        )
        return tmp_path / "shapes"

    return save


@pytest.mark.parametrize("kind", FILES)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r", "  \n"])
def test_any_encoding_and_line_ending(saved, kind, encoding, newline):
    path = saved(f"# Größen\n\n{FILES[kind]}\n".replace("\n", newline), encoding)
    assert listed(path) == EXPECTED
    assert shapes.resolve(str(path), [1])[1].groups == 16 * (kind != "list")


@pytest.mark.parametrize("kind", TABLES)
@pytest.mark.parametrize("delimiter", [",", ";", "\t"])
@pytest.mark.parametrize("cell", ["{}", '"{}"', " {} "])
def test_as_a_spreadsheet_saves_it(saved, kind, delimiter, cell):
    rows = [
        ["Shapes für Q3"],
        [],
        *(line.split(",") for line in FILES[kind].splitlines()),
        [""] * 4,
    ]
    text = "".join(delimiter.join(["", *map(cell.format, row), ""]) + "\r\n" for row in rows)
    assert listed(saved(f"sep={delimiter}\r\n{text}", "cp1252")) == EXPECTED


@pytest.mark.parametrize(
    "number",
    [
        '"16,384"',
        "16384.0",
        "16 384",
        "16\xa0384",
        "'16384",
        "016384",
        "1.6384E+04",
        "1.638400e4",
        "16_384",
    ],
)
def test_as_people_write_a_number(saved, number):
    assert listed(saved(f"k,n,m\n{number},2,1\n")) == ["1x2x16384"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("M,N,K\n1,2,3\n1,4,096,8\n", "line 3: it has 4 cells, but the header has 3"),
        ("M;N;K\n1;4.096;8\n", "line 2: N is '4.096', whose point may or may not mark thousands"),
        ("M,N,K\n1,4.10E+03,8\n", r"line 2: N is '4.10E\+03', but must be a whole number"),
        ("M,N,K\n\n1,2\n", "line 3: K is ''"),
        ("M,N,K\n0,2,3\n", "line 2: M is '0'"),
        ("M,N,K\n1,2.5,3\n", "line 2: N is '2.5'"),
        ("name,M,N,K\nTotal,1,2,3\n", "line 2: it is a total"),
        ("M,N,K\n#DIV/0!,2,3\n", "line 2: M is '#DIV/0!'"),
        ('M,N,K\n1,2,"3\n', "line 2: unexpected end"),
        ("M,N,K,m\n1,2,3,4\n", "line 1: each of M, N and K must head one column"),
        ("1,2,3\n", "line 1: '1,2,3' is not MxNxK, and no line is a header"),
        ("M,N,K\n", "it holds no shape"),
        ("", "it holds no shape"),
        (FILES["tunable op"] + "GemmTunableOp_float_NN,nn_12_,x\n", "line 4: it has no key like"),
        ("hipblaslt-bench -m 1 -n 2\n", "line 1: -k is 'missing'"),
        ("- {M: 1, N: 2, K: 3}\n- {M: 1, N: 2}\n", "line 2: K is 'missing'"),
        ("- {M: 1, N: 4,096, K: 3}\n", "line 1: a comma splits a number"),
        ("- {M: 1, N: 2, K: 3\n- x: [\n", r"line \d: it is not YAML"),
        ('{"hidden_size": 8,\n}', "line 2: it is not JSON"),
        ('{"hidden_size": 8}', "it has no num_attention_heads"),
        (b"PK\x03\x04", "it is a workbook"),
        (b"1" * (17 << 20), "over the limit of 16 MiB"),
        (
            "{" + ", ".join(f"{name}: {list(range(1, 99))}" for name in "MNK") + "}",
            "over 200,000 shapes",
        ),
    ],
    ids=lambda value: str(value)[:25],
)
def test_a_bad_file_names_its_line_and_cause(saved, text, message):
    with pytest.raises(shapes.ShapeError, match=f"/shapes: .*{message}"):
        listed(saved(text))


@given(
    st.sampled_from(list(FILES.values())),
    st.integers(0, 150),
    st.integers(0, 9),
    st.text('\n,;"{[:&*-1x\x00 ', max_size=4),
)
def test_damage_is_never_a_crash(tmp_path, text, at, removed, inserted):
    (tmp_path / "shapes").write_text(text[:at] + inserted + text[at + removed :])
    try:
        outcome = listed(tmp_path / "shapes")[0]
    except shapes.ShapeError as error:
        outcome = str(error)
    assert outcome[0].isdigit() or outcome.startswith(str(tmp_path))


def layers(source):
    return {
        entry.label: (*entry.shape[1:], entry.groups) for entry in shapes.resolve(str(source), [1])
    }


def test_presets():
    assert layers("llama3-70b") == {
        "qkv_proj": (10240, 8192, 0),
        "o_proj": (8192, 8192, 0),
        "gate_up_proj": (57344, 8192, 0),
        "down_proj": (8192, 28672, 0),
    }
    deepseek = layers("deepseek-v3")
    assert (deepseek["qkv_a_proj"], deepseek["experts.down_proj"]) == (
        (2112, 7168, 0),
        (7168, 2048, 256),
    )
    assert layers("qwen3-moe")["experts.gate_up_proj"] == (3072, 4096, 128)


@pytest.mark.parametrize("family", ["Llama", "Qwen3Moe", "DeepseekV3", "Mixtral", "GPTNeoX"])
def test_a_config_gives_as_many_weights_as_its_model_has(tmp_path, family):
    import torch
    import transformers

    config = getattr(transformers, f"{family}Config")(num_hidden_layers=1)
    config.first_k_dense_replace = config.n_shared_experts = 0
    config.save_pretrained(tmp_path)
    with torch.device("meta"):
        layer = getattr(transformers, f"{family}Model")(config).layers[0]
    weights = sum(
        p.numel()
        for name, p in layer.named_parameters()
        if p.dim() > 1 and "gate.weight" not in name
    )
    assert sum(n * k * max(groups, 1) for n, k, groups in layers(tmp_path).values()) == weights
    nested = {"text_config": json.loads((tmp_path / "config.json").read_text())}
    (tmp_path / "nested.json").write_text(json.dumps(nested))
    assert layers(tmp_path / "nested.json") == layers(tmp_path)


@pytest.mark.parametrize("kind", FILES)
def test_pasted_from_a_page(saved, kind):
    text = FILES[kind].replace(",batch_count", ",Batch Count")
    assert listed(saved(f"```\n{text}```\n")) == EXPECTED
    assert shapes.resolve(str(saved(text)), [1])[1].groups == 16 * (kind != "list")


def test_list_shapes_prints_each_once_and_reads_back(saved, capsys):
    assert (
        main(["bench", "--list-shapes", "--shapes", "llama3-8b, 2x3x4,2x3x4", "--tokens", "1,7"])
        == 0
    )
    out = capsys.readouterr().out
    assert out.split()[:2] + out.split()[8:] == ["1x6144x4096", "7x6144x4096", "2x3x4"]
    assert listed(saved(out)) == out.split()
