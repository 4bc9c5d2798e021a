from genai_ops.cli import main

raise SystemExit(main())
