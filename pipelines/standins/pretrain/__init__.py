"""How the trained stand-ins were made: `python -m scadapter.pipelines.standins.pretrain -h`."""
