"""splink on the records of `linkage_sets.people`, trained without labels by EM."""

from typing import Any


def link_with_splink(left: Any, right: Any) -> set[tuple[int, int]]:
    """Give the pairs with a match probability of a half or more, at most one for each row."""
    from splink import DuckDBAPI, Linker, SettingsCreator, block_on
    from splink import comparison_library as compare

    rules = [
        block_on("given", "surname"),
        block_on("born"),
        block_on("phone"),
        block_on("street", "zip"),
        block_on("surname", "town"),
    ]
    comparisons = [compare.NameComparison(name) for name in ("given", "surname")]
    comparisons += [compare.JaroWinklerAtThresholds(name) for name in ("street", "town")]
    comparisons += [
        compare.DamerauLevenshteinAtThresholds(name, 1) for name in ("born", "zip", "phone")
    ]
    comparisons += [compare.ExactMatch(name) for name in ("sex", "number", "country")]
    settings = SettingsCreator(
        link_type="link_only", comparisons=comparisons, blocking_rules_to_generate_predictions=rules
    )
    database = DuckDBAPI()
    tables = [
        database.register(table.assign(unique_id=range(len(table))), dataset_display_name=name)
        for name, table in [("a", left), ("b", right)]
    ]
    linker = Linker(tables, settings, log_level="ERROR")
    linker.training.estimate_probability_two_random_records_match([block_on("phone")], recall=0.5)
    linker.training.estimate_u_using_random_sampling(max_pairs=1e6, seed=0)
    for rule in block_on("phone"), block_on("given", "surname"):
        linker.training.estimate_parameters_using_expectation_maximisation(rule)
    pairs = linker.inference.predict(threshold_match_probability=0.5).as_pandas_dataframe()
    pairs = pairs.sort_values("match_weight", ascending=False)
    pairs = pairs.drop_duplicates("unique_id_l").drop_duplicates("unique_id_r")
    return set(zip(pairs["unique_id_l"], pairs["unique_id_r"], strict=True))
