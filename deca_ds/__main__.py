from deca_ds.cli.main import main

raise SystemExit(main())
