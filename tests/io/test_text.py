"""The encoding of a text file."""

import itertools

import pytest

from nearkin.io import text as text_module
from nearkin.io.dialect import Dialect, FileFormat
from nearkin.io.reading import read_chunks, read_whole

pytestmark = pytest.mark.usefixtures("flags_in_messages")

WESTERN_NAMES = ["Größe", "Fläche", "Höhe", "Année", "Durée", "Población", "Preço", "Vægt", "Città"]


@pytest.fixture
def read(tmp_path):
    def read(content, **options):
        (tmp_path / "data.csv").write_bytes(content)
        return read_whole(tmp_path / "data.csv", Dialect(**options))

    return read


@pytest.mark.parametrize(
    ("encoding", "cities"),
    [
        ("cp1251", ["Москва", "Казань", "Новосибирск", "Екатеринбург"]),
        ("iso8859-2", ["Łódź", "Gdańsk", "Poznań", "Świnoujście"]),
        ("gbk", ["北京", "上海", "广州", "深圳"]),
        ("gb18030", ["北京", "上海", "广州", "深圳", "𠮷林"]),
        ("shift_jis", ["東京", "大阪", "さいたま", "横浜"]),
        ("cp932", ["東京①", "大阪", "さいたま", "髙崎"]),
        ("utf-16", ["Oslo", "Bergen", "Tromsø", "Bodø"]),
        ("utf-8", ["−5.5", "€40", "°C", "x"]),
        ("ascii", ["a", "b", "c", "d"]),
    ],
)
def test_an_encoding_other_than_utf8_is_named(read, caplog, encoding, cities):
    text = "city,x\n" + "".join(f"{city},1\n" for city in cities)
    assert read(text.encode(encoding)).original["city"].to_pylist() == cities
    assert ("--encoding" in caplog.text) == (encoding not in ("utf-8", "ascii"))


def test_numbers_under_two_accented_western_names(read):
    rows = "".join(f"{row},5;{row * 37}\n" for row in range(20))
    for names in itertools.combinations(WESTERN_NAMES, 2):
        text = ";".join(names) + "\n" + rows
        assert tuple(read(text.encode("cp1252")).original.column_names) == names


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_utf16_needs_its_mark_or_the_option(read, encoding):
    text = "city,x\nTromsø,1\n"
    expected = {"city": ["Tromsø"], "x": ["1"]}
    assert read(f"\ufeff{text}".encode(encoding)).original.to_pydict() == expected
    with pytest.raises(ValueError, match="--encoding, such as utf-16-le"):
        read(text.encode(encoding))
    assert read(text.encode(encoding), encoding=encoding).original.to_pydict() == expected


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_a_first_accent_far_into_a_streamed_file(tmp_path, encoding):
    path = tmp_path / "late.csv"
    path.write_bytes(("a,b\n" + "1,plain\n" * 100_000 + "2,café\n").encode(encoding))
    assert list(read_chunks(path, Dialect()))[-1].original["b"][-1].as_py() == "café"


@pytest.mark.parametrize("size", range(1, 9))
def test_the_sample_is_never_cut_inside_a_character(read, monkeypatch, size):
    monkeypatch.setattr(text_module, "_PART_BYTES", size)
    assert read(("a,b\n" + "1,東京€é\n" * 40).encode()).file_format.encoding == "UTF-8"


def test_a_file_in_two_encodings_is_refused(read):
    with pytest.raises(ValueError, match=r"not all text in UTF-8.*--encoding"):
        read(("a,b\n" + "1,é\n" * 30_000).encode() + "2,é\n".encode("cp1252"))


@pytest.mark.parametrize("earlier", ["cp1252", "Windows-1252"])
@pytest.mark.parametrize("later", ["cp1252", "utf-8", "utf-8-sig", "utf-16"])
def test_an_earlier_encoding_holds_unless_a_file_is_in_unicode(read, earlier, later):
    remembered = FileFormat.from_dict(FileFormat(encoding=earlier).to_dict())
    chunk = read("city,x\nTromsø,1\n".encode(later), remembered=remembered)
    assert chunk.original["city"].to_pylist() == ["Tromsø"]


@pytest.mark.parametrize("earlier", ["UTF-8", "utf-16"])
def test_a_legacy_file_is_detected_after_one_in_unicode(read, earlier):
    chunk = read("Größe,x\n1,2\n".encode("cp1252"), remembered=FileFormat(encoding=earlier))
    assert chunk.original.column_names == ["Größe", "x"]
