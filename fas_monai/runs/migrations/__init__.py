"""All that is known of what earlier releases stored. The rest of the package sees today's forms alone.

| Module | Brings up to date |
|---|---|
| `records` | The `run.json` of a run or an export |
| `weights` | The `state_dict` of a network. That of the loss is in `fairness.losses.migration` |
| `paths` | The import paths of our classes |
| `decisions` | The decisions in a run's predictions |
| `orientation` | How a stored model reads NIfTI |
| `unfinished` | The data of an unfinished run |
| `studies` | The names of a finished study's runs |
| `configs` | The configs of an export or of a copied bundle |
"""
